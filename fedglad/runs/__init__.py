"""Runs, and what they leave on disk.

`runner` is the course that every command takes, and `experiment` adds the folder of `distill/` and `train/`.
A run keeps its sets in a `sets.SetStore`. `reading` finds a set at any path, and gives a `stored.StoredSet`.
"""
