"""Features turn images into vectors: the networks under which real and synthetic images are compared."""
