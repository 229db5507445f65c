"""A whole distillation run, from settings to its folder."""
