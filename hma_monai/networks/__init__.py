"""The Vision Transformer, its attention variants and heads, and loading its weights."""
