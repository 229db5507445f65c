"""Reading labelled images, and dividing them among clients."""
