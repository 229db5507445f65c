"""A whole convolutional block as one native CPU operation."""
