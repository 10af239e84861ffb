"""Packing a bundle for the model zoo, and improving a classifier in MONAI Label."""
