"""A grid of runs: checked, run in parallel, and put into tables and plots."""
