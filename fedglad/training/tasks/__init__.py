"""What `fedglad train` can train: a classifier, a diffusion model or a GAN."""
