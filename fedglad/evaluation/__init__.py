"""Fresh networks train on a synthetic set and on its controls, and are tested on real data."""
