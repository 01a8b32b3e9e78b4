"""From an image file to cell crops of a fixed physical size."""
