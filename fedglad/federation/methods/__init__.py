"""Each method keeps its client half and its server half in one file."""
