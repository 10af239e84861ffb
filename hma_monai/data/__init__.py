"""Label tables to a manifest, image reading, the pixel cache and synthetic phantoms."""
