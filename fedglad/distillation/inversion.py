"""Fitting a set to summed statistics alone. It reads no example, so it costs no privacy.

First the images are seen through random zooms and turns, and made to match each class's mean features,
their covariance and their texture. That makes them look like their class. Then, for a pretrained backbone,
small changes make the head that a learner would fit to these very images classify the Gaussians well.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fedglad.config.distill import DistillSettings
from fedglad.core.devices import send
from fedglad.core.meter import Meter
from fedglad.core.seeds import Seed
from fedglad.distillation.latents import LatentOptimizer
from fedglad.distillation.moments import MomentLoss, Stage, Statistics
from fedglad.distillation.objectives.ridge import colour_spread
from fedglad.distillation.spaces.base import Latents
from fedglad.distillation.split_backward import Renderer

PIXELS_AT_ONCE = 40 * 128**2
COARSEST, FALL = 4, 0.7
"""Steps are summed over a pyramid of sizes down to this side, each weighing so much of the one before."""
LEAST_COLOUR = 0.02


FOR_BACKBONES = (
    Stage(share=0.6, rate=1.5, zoom=0.2, means=1, whitening=0, covariance=1, texture=200, smoothness=10),
    Stage(share=0.4, rate=0.4, zoom=0.0, means=0.2, whitening=0, floor=0, head=1),
)
FOR_NEW_NETWORKS = (
    Stage(share=0.4, rate=8.0, zoom=0.05, means=10, whitening=0.0, emphasis=1.8, covariance=5),
    Stage(share=0.6, rate=3.0, zoom=0.05, means=10, whitening=0.6, emphasis=1.8, covariance=5, head=0.5),
)


def fit(
    renderer: Renderer,
    latents: Latents,
    known: Sequence[Statistics],
    settings: DistillSettings,
    seed: Seed,
    meter: Meter,
) -> None:
    """Step the latents in place. They are ordered by class, with as many for each."""
    fitting, space = settings.fitting, renderer.space
    stages = FOR_BACKBONES if any(one.backbone.pretrained for one in known) else FOR_NEW_NETWORKS
    tick, draws = meter.ticker(fitting.iterations), seed.generator()
    for stage in stages:
        if not (steps := round(stage.share * fitting.iterations)):
            continue
        target = _Target(renderer, latents, known, stage, draws)
        optimizer = LatentOptimizer(latents, space.rates(settings), fitting.latent_optimizer)
        for step in range(steps):
            optimizer.begin_step(stage.rate * min((step + 1) / 10, 1 - step / steps))
            renderer.backward(latents, target, optimizer.update)
            tick()
            space.compute.stop_if_abandoned()


class _Target:
    """Its score means nothing, but its gradient is the step that the pictures should take."""

    def __init__(
        self,
        renderer: Renderer,
        latents: Latents,
        known: Sequence[Statistics],
        stage: Stage,
        draws: torch.Generator,
    ) -> None:
        self.stage, self.draws, self.normalisation = stage, draws, renderer.space.image_format.normalisation
        pixels = self.normalisation.undo(renderer.pictures(latents))
        self.count, channels, side, _ = pixels.shape
        self.batch = max(PIXELS_AT_ONCE // max(side, *(one.backbone.side(side) for one in known)) ** 2, 1)
        self.terms = [len(part) for part in pixels.split(self.batch)]
        self.losses = [MomentLoss(one, stage, pixels.split(self.batch), draws) for one in known]
        self.colours = colour_spread(pixels) + LEAST_COLOUR * torch.eye(channels, device=pixels.device)

    def score(self, pictures: Tensor, rows: slice) -> Tensor:
        parts = self.normalisation.undo(pictures.detach()).split(self.batch)
        steps = [self._gradient(part, rows.start + k * self.batch) for k, part in enumerate(parts)]
        return (pictures * torch.cat(steps)).sum()

    def _gradient(self, pixels: Tensor, start: int) -> Tensor:
        pixels, rows = pixels.requires_grad_(), slice(start, start + len(pixels))
        seen = _zoomed(pixels, self.stage.zoom, self.draws) if self.stage.zoom else pixels
        rounding = (torch.rand(pixels.shape[1:], generator=self.draws) - 0.5) / 255
        loss = torch.stack([one(seen + send(rounding, pixels.device), rows) for one in self.losses]).mean()
        if self.stage.smoothness:
            edges = pixels.diff(2, dim=2).abs().mean() + pixels.diff(2, dim=3).abs().mean()
            loss = loss + self.stage.smoothness * edges * len(pixels) / self.count
        (gradient,) = torch.autograd.grad(loss, pixels)
        return _coarse_first(torch.einsum("ij,njhw->nihw", self.colours, gradient))


def _zoomed(pixels: Tensor, strength: float, draws: torch.Generator) -> Tensor:
    """Never mirrored: the sums are of unmirrored images, so shoes would have to point both ways."""
    zoom, turn, across, down = strength * (2 * torch.rand(4, len(pixels), generator=draws) - 1)
    cos, sin = zoom.exp() * turn.cos(), zoom.exp() * turn.sin()
    matrices = torch.stack([cos, -sin, across / 2, sin, cos, down / 2], 1).view(-1, 2, 3)
    place = pixels.device if pixels.is_cuda else torch.device("cpu")  # Apple's GPUs lack the backward pass
    grid = F.affine_grid(send(matrices, place), list(pixels.shape), align_corners=False)
    zoomed = F.grid_sample(pixels.to(place), grid, padding_mode="reflection", align_corners=False)
    return zoomed.to(pixels.device)


def _coarse_first(gradient: Tensor) -> Tensor:
    """The step that a pyramid of images would take. A network's own gradient is nearly all fine speckle."""
    levels = [gradient]
    for _ in range(int(math.log2(gradient.shape[-1] / COARSEST))):
        levels.append(F.avg_pool2d(levels[-1], 2))
    step = torch.zeros_like(levels[-1])
    for level in reversed(levels):
        step = FALL * F.interpolate(step, level.shape[-2:], mode="bilinear")
        step = step + level / (level.square().mean((1, 2, 3), keepdim=True).sqrt() + 1e-20)
    return step
