"""Denoising diffusion (Ho et al., arXiv 2006.11239), whose equation numbers these are.

The cosine schedule, and sampling on a subsequence of the timesteps, are Nichol and Dhariwal's
(arXiv 2102.09672). Images run from −1 to 1, and timesteps from 0, clean, to T.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Generator, Tensor

from fedglad.core.devices import send

COSINE_OFFSET = 0.008
MAX_BETA = 0.999

Denoiser = Callable[[Tensor, Tensor], Tensor]
"""From noisy images and their timesteps to an estimate of the noise in them."""


class Diffusion:
    def __init__(self, timesteps: int) -> None:
        self.timesteps = timesteps
        share = torch.linspace(0, 1, timesteps + 1, dtype=torch.float64)
        curve = ((share + COSINE_OFFSET) / (1 + COSINE_OFFSET) * math.pi / 2).cos() ** 2
        alphas = (curve[1:] / curve[:-1]).clamp(min=1 - MAX_BETA)
        self.alpha_bar = torch.cat([alphas.new_ones(1), alphas.cumprod(0)])
        """ᾱ: the share of the variance at each timestep that is the image's."""

    def scales(self, t: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
        """√ᾱ and √(1 − ᾱ), shaped to multiply images. Timesteps stay on the CPU."""
        alpha_bar = self.alpha_bar[t].view(-1, 1, 1, 1)
        signal, noise = send(torch.stack([alpha_bar, 1 - alpha_bar]).sqrt().float(), device)
        return signal, noise

    def draw_timesteps(self, count: int, draws: Generator) -> Tensor:
        """Each is uniform from 1 to T. Together they are evenly spaced, which steadies a batch's loss."""
        offset = torch.randint(self.timesteps, (), generator=draws)
        return (torch.randperm(count, generator=draws) * self.timesteps + offset) // count + 1

    def noised(self, clean: Tensor, t: Tensor, noise: Tensor) -> Tensor:
        """Equation 4."""
        signal, spread = self.scales(t, clean.device)
        return signal * clean + spread * noise

    def losses(self, denoiser: Denoiser, clean: Tensor, t: Tensor, noise: Tensor) -> Tensor:
        """Equation 14, for each image: the mean squared error of the estimated noise."""
        return (denoiser(self.noised(clean, t, noise), t) - noise).square().mean((1, 2, 3))

    def posterior(self, clean: Tensor, noisy: Tensor, t: int, s: int) -> tuple[Tensor, float]:
        """Equation 7: the mean and variance at an earlier timestep s, given the images at 0 and at t."""
        now, then = float(self.alpha_bar[t]), float(self.alpha_bar[s])
        beta = 1 - now / then
        mean = math.sqrt(then) * beta * clean + math.sqrt(1 - beta) * (1 - then) * noisy
        return mean / (1 - now), beta * (1 - then) / (1 - now)

    @torch.no_grad()
    def sample(self, denoiser: Denoiser, noise: Callable[[], Tensor], steps: int) -> Tensor:
        """Ancestral sampling, through `steps` evenly spaced timesteps. `noise` draws a new batch of it."""
        x = noise()
        for t, s in pairwise(self.timesteps * k // steps for k in range(steps, -1, -1)):
            each = torch.full((len(x),), t)
            signal, spread = self.scales(each, x.device)
            clean = ((x - spread * denoiser(x, each)) / signal).clamp(-1, 1)
            mean, variance = self.posterior(clean, x, t, s)
            x = mean + math.sqrt(variance) * noise() if s else mean
        return x


def noise_from(streams: Sequence[Generator], shape: Sequence[int], device: torch.device) -> Tensor:
    """A stream for each image, so that an image does not depend on the batch that it is in."""
    return send(torch.stack([torch.randn(shape, generator=stream) for stream in streams]), device)
