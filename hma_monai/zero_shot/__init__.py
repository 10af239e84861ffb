"""Scoring findings that have no labelled image, by way of their names: multi-label generalised zero-shot learning."""
