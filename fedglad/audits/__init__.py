"""What a run's gradients, weights and images reveal. Every figure here is as private as the data itself."""
