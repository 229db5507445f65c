"""Central training: one model on one dataset, with or without differential privacy."""
