"""Objectives measure targets on real data, then score synthetic pictures against them."""
