"""Spaces turn parameters into normalised images."""
