"""The architectures that are matched against, trained and evaluated."""
