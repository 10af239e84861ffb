"""What leaves us: a packed bundle, and results for a PACS."""
