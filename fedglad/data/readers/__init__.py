"""One reader for each way of storing labelled images."""
