"""A distillation run, from its settings to its folder."""
