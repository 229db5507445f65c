"""Engines carry requests to clients and uploads back, and do nothing else."""
