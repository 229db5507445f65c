"""Judging a synthetic set: fresh networks train on it and on its controls, and are tested on real data."""
