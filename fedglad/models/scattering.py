"""A fixed wavelet scattering transform (Oyallon and Mallat, 2015): good features that no data has shaped.

Noise grows with the number of values that are released, so each map is kept only to a few spatial
frequencies, and colour only coarsely.
"""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

SIDE, GRID = 32, 8
POWER, FLOOR = 0.3, 1e-3
"""Energies are compressed, so that faint edges count too."""
SHARED = 0.7
"""This much of the energy that all orientations share is taken out, or it would dominate the variance."""
BALLAST = 4.0
"""A constant last feature. Beside it, an image's contrast survives the scaling to unit length."""


def scatter(pixels: Tensor) -> Tensor:
    """Unit vectors for N×C×S×S images from 0 to 1."""
    pixels = F.adaptive_avg_pool2d(pixels, SIDE) if pixels.shape[-1] != SIDE else pixels
    grey = pixels.mean(1, keepdim=True)
    waves = _wavelets(grey, 8)
    fine, coarse = _modulus(waves), _modulus(_wavelets(F.avg_pool2d(grey, 2), 8))
    signed = waves[:, 0, :, ::2].flatten(1, 2)
    red, green, blue = F.avg_pool2d(pixels, 2).expand(-1, 3, -1, -1).unbind(1)
    colours = torch.stack([red - blue, (red + blue) / 2 - green], 1)
    maps = [  # with the highest spatial frequency that is kept, and a weight
        (_pooled(grey) - 0.5, 8.0, 0.2),
        (_oriented(fine), 5.0, 1.0),
        (_oriented(coarse), 5.0, 1.0),
        (_oriented(_modulus(_wavelets(fine, 4))), 2.5, 1.2),
        (_energy(signed.relu()) - _energy((-signed).relu()), 3.5, 0.6),  # which side of an edge is bright
        (_pooled(colours), 3.5, 0.5),
        (_energy(_modulus(_wavelets(colours, 4))), 2.5, 0.4),
    ]
    parts = [weight * (x.flatten(2) @ _cosines(reach, x.device)).flatten(1) for x, reach, weight in maps]
    return F.normalize(F.pad(torch.cat(parts, 1), (0, 1), value=BALLAST))


def _wavelets(maps: Tensor, angles: int) -> Tensor:
    """N × channels × (real, imaginary) × angles, at half the side."""
    channels = maps.shape[1]
    filters = _morlets(angles, maps.device).repeat(channels, 1, 1, 1)
    padded = F.pad(maps, [2] * 4, mode="replicate")
    return F.conv2d(padded, filters, stride=2, groups=channels).unflatten(1, (channels, 2, angles))


def _modulus(waves: Tensor) -> Tensor:
    return (waves.square().sum(2) + 1e-6).sqrt().flatten(1, 2)


def _pooled(maps: Tensor) -> Tensor:
    return F.avg_pool2d(maps, maps.shape[-1] // GRID) if maps.shape[-1] > GRID else maps


def _energy(maps: Tensor) -> Tensor:
    return (_pooled(maps) + FLOOR) ** POWER


def _oriented(maps: Tensor) -> Tensor:
    energy = _energy(maps)
    return energy - SHARED * energy.mean(1, keepdim=True)


@functools.cache
def _morlets(angles: int, device: torch.device) -> Tensor:
    down, across = torch.meshgrid(*[torch.arange(-2.0, 3.0, device="cpu")] * 2, indexing="ij")
    angle = (math.pi / angles * torch.arange(angles, device="cpu"))[:, None, None]
    along, aside = across * angle.cos() + down * angle.sin(), down * angle.cos() - across * angle.sin()
    envelope = torch.exp(-(along**2 + (aside / 2) ** 2) / (2 * 0.8**2))
    envelope = envelope / envelope.sum((1, 2), keepdim=True)
    wave = envelope * torch.exp(0.75j * math.pi * along)
    wave = wave - envelope * wave.sum((1, 2), keepdim=True)
    return torch.cat([wave.real, wave.imag])[:, None].to(device)


@functools.cache
def _cosines(reach: float, device: torch.device) -> Tensor:
    """The grid's cosine basis below a frequency. Higher ones vary less, so they are weighted up."""
    k = torch.arange(float(GRID), device="cpu")
    waves = F.normalize(torch.cos(math.pi / GRID * k[:, None] * (k + 0.5)))
    frequency = torch.hypot(k[:, None], k).flatten()
    return (torch.kron(waves, waves) * (1 + frequency[:, None]).sqrt())[frequency < reach].T.to(device)
