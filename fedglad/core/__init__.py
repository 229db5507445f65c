"""What every layer shares: errors, seeds, registries, records and files."""
