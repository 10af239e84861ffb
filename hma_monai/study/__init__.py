"""Comparing methods over seeds: pretrain, evaluate, tabulate."""
