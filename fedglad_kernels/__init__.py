"""Building, caching and choosing native kernels, for fedglad's networks and for stylegan_xl alike."""
