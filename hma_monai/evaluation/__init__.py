"""From a backbone to a calibrated classifier: features, heads, uncertainty, and the runs of the classifier bundles."""
