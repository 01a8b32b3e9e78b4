"""Training the network that finds cells and measures the scale."""
