"""Frozen, validated settings and the presets. Nothing here imports torch."""
