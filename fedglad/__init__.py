"""Federated dataset distillation."""
