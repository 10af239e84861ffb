"""Preprocessing for each modality, and the random views that training sees."""
