"""DINO pretraining on MONAI's Ignite engine, and what a pretrained backbone can show."""
