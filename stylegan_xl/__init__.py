"""StyleGAN-XL generators."""
