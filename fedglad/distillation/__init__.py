"""Fitting synthetic images to real data: spaces, objectives and the split backward pass."""
