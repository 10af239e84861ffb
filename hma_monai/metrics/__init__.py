"""Scores of predictions, as pure functions on arrays, and their intervals over patients."""
