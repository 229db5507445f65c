"""A central training, from its settings to its folder."""
