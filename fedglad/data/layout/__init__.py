"""What the files at a path mean: which are examples, and of which class, split, client and group."""
