"""Voice activity detection, and segmentation of recordings into speech segments."""
