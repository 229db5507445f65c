"""Fitting a set to summed statistics alone. It reads no example, so it costs no privacy.

First the images are seen through random zooms and turns, and made to match each class's mean features,
their covariance and their texture. That makes them look like their class. Then, for a pretrained backbone,
small changes make the head that a learner would fit to these very images classify the Gaussians well.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fedglad.config.distill import DistillSettings
from fedglad.core.devices import send
from fedglad.core.meter import Meter
from fedglad.core.seeds import Seed
from fedglad.distillation.gaussians import Gaussians
from fedglad.distillation.latents import LatentOptimizer
from fedglad.distillation.objectives.ridge import colour_spread
from fedglad.distillation.spaces.base import Latents
from fedglad.distillation.split_backward import Renderer
from fedglad.models.backbones import Backbone

PIXELS_AT_ONCE = 40 * 128**2
RIDGE, DRAWS = 0.1, 4096
FIRST_LOG_SCALE, SCALE_RATE = 2.0, 0.03
COARSEST, FALL = 4, 0.7
"""Steps are summed over a pyramid of sizes down to this side, each weighing so much of the one before."""
LEAST_COLOUR = 0.02


@dataclass(frozen=True)
class Stage:
    """A stretch of the fit, and the weight of each term in it."""

    share: float
    rate: float
    zoom: float
    """How far the images are zoomed, turned and moved. At 0 they are seen as they will be exported."""
    means: float
    whitening: float
    """The power of the covariance by which the distance between means is divided."""
    floor: float = 3.0
    """No variance counts as less than this many times their mean. Finer detail is too slow to fit."""
    emphasis: float = 0.0
    """How much further apart the classes are set, along the directions that vary least."""
    covariance: float = 0.0
    texture: float = 0.0
    smoothness: float = 0.0
    head: float = 0.0


FOR_BACKBONES = (
    Stage(share=0.6, rate=1.5, zoom=0.2, means=1, whitening=0, covariance=1, texture=50, smoothness=10),
    Stage(share=0.4, rate=0.4, zoom=0.0, means=0.2, whitening=0, floor=0, head=1),
)
FOR_NEW_NETWORKS = (
    Stage(share=0.4, rate=8.0, zoom=0.05, means=10, whitening=0.0, emphasis=1.8, covariance=5),
    Stage(share=0.6, rate=3.0, zoom=0.05, means=10, whitening=0.6, emphasis=1.8, covariance=5, head=0.5),
)


@dataclass(frozen=True)
class Statistics:
    """All that the server knows of the data under one backbone."""

    backbone: Backbone
    gaussians: Gaussians
    textures: list[Tensor]
    """For each of several layers, classes × (mean, mean square) × channels."""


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
        steps = round(stage.share * fitting.iterations)
        optimizer = LatentOptimizer(latents, space.rates(settings), fitting.latent_optimizer)
        pixels = space.image_format.normalisation.undo(renderer.pictures(latents))
        target = _Target(renderer, stage, [_Loss(one, stage, pixels, draws) for one in known], pixels, draws)
        for step in range(steps):
            optimizer.begin_step(stage.rate * min((step + 1) / 10, 1 - step / steps))
            renderer.backward(latents, target, lambda rows, x: optimizer.update(rows, space.precondition(x)))  # noqa: B023
            tick()
            space.compute.stop_if_abandoned()


class _Target:
    """Scores a batch of pictures beside what the others last gave, so memory follows the batch."""

    def __init__(
        self,
        renderer: Renderer,
        stage: Stage,
        losses: list["_Loss"],
        pixels: Tensor,
        draws: torch.Generator,
    ) -> None:
        self.stage, self.losses, self.draws = stage, losses, draws
        self.normalisation, self.count = renderer.space.image_format.normalisation, len(pixels)
        self.batch = min(_batch(loss.backbone, pixels) for loss in losses)
        self.terms = [len(part) for part in pixels.split(self.batch)]
        eye = torch.eye(pixels.shape[1], device=pixels.device)
        self.colours = colour_spread(pixels) + LEAST_COLOUR * eye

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


class _Loss:
    def __init__(self, known: Statistics, stage: Stage, pixels: Tensor, draws: torch.Generator) -> None:
        gaussians, device = known.gaussians, pixels.device
        self.backbone, self.stage, self.draws = known.backbone, stage, draws
        damped = gaussians.damped.clamp(min=stage.floor * gaussians.variances.mean())
        means = _emphasised(gaussians, stage.emphasis)
        self.means, axes, damped = (x.to(device) for x in (means, gaussians.axes, damped))
        self.classes, self.root = len(self.means), axes * damped.sqrt()
        self.metric = axes / damped**stage.whitening
        self.metric /= ((self.means - self.means.mean(0)) @ self.metric).square().sum(1).mean().sqrt() + 1e-12
        scale = damped ** min(stage.whitening, 0.5)
        self.whitening, self.whitened = axes / scale, gaussians.variances.to(device) / scale**2
        self.textures = [_deviations(x.to(device)) for x in known.textures] if stage.texture else []
        with torch.no_grad():
            batches = [self._measure(part) for part in pixels.split(_batch(self.backbone, pixels))]
        self.last = [torch.cat(column) for column in zip(*batches, strict=True)]
        self.log_scale = torch.tensor(FIRST_LOG_SCALE, device=device, requires_grad=True)

    def __call__(self, pixels: Tensor, rows: slice) -> Tensor:
        stage, fresh = self.stage, self._measure(pixels)
        features, *textures = whole = [
            torch.cat([old[: rows.start], new, old[rows.stop :]])
            for old, new in zip(self.last, fresh, strict=True)
        ]
        self.last = [x.detach() for x in whole]
        by_class = features.unflatten(0, (self.classes, -1))
        loss = stage.means * ((by_class.mean(1) - self.means) @ self.metric).square().sum(1).mean()
        if stage.covariance and by_class.shape[1] > 1:
            loss = loss + stage.covariance * self._covariance_error(by_class)
        for own, real in zip(textures, self.textures, strict=True):
            own = _deviations(own.unflatten(0, (self.classes, -1)).mean(1))
            loss = (
                loss + 4 * stage.texture / len(textures) * (own - real).square().sum() / real.square().sum()
            )
        return loss + stage.head * self._head_loss(features) if stage.head else loss

    def _measure(self, pixels: Tensor) -> list[Tensor]:
        features, textures = self.backbone.textured(pixels) if self.textures else (self.backbone(pixels), [])
        return [features, *textures]

    def _covariance_error(self, by_class: Tensor) -> Tensor:
        offsets = (by_class - by_class.mean(1, keepdim=True)).flatten(0, 1) @ self.whitening
        covariance = offsets.T @ offsets / (len(offsets) - self.classes)
        return (covariance - self.whitened.diag()).square().sum() / (self.whitened.square().sum() + 1e-12)

    def _head_loss(self, features: Tensor) -> Tensor:
        """The cross-entropy, on draws from the Gaussians, of the ridge head that the set defines."""
        centre, device = features.mean(0), features.device
        centred, eye = features - centre, torch.eye(self.classes, device=device)
        targets = eye.repeat_interleave(len(features) // self.classes, 0) - 1 / self.classes
        kernel = centred @ centred.T
        damping = (RIDGE * kernel.diagonal().mean() + 1e-12) * torch.eye(len(kernel), device=device)
        head = centred.T @ torch.linalg.solve_ex(kernel + damping, targets)[0]
        each = max(DRAWS // self.classes, 2)
        noise = send(torch.randn(each * self.classes, self.classes, generator=self.draws), device)
        spread = self.root.T @ head
        spread = torch.linalg.cholesky_ex(
            spread.T @ spread + 1e-3 * spread.square().sum(0).mean() * eye + 1e-12 * eye
        )[0]
        logits = ((self.means - centre) @ head).repeat(each, 1) + noise @ spread.T
        labels = torch.arange(self.classes, device=device).repeat(each)
        # A learner's scale is free, so it follows the best one.
        (slope,) = torch.autograd.grad(
            F.cross_entropy(logits.detach() * self.log_scale.exp(), labels), self.log_scale
        )
        self.log_scale.data -= SCALE_RATE * slope.sign()
        return F.cross_entropy(logits * self.log_scale.detach().exp(), labels)


def _emphasised(gaussians: Gaussians, strength: float) -> Tensor:
    """A network that has few images to learn from misses faint differences. Noise would be stressed too."""
    usual, apart = gaussians.variances.mean() + 1e-12, gaussians.means - gaussians.means.mean(0)
    gains = strength / (1 + gaussians.variances / (3 * usual)) / (1 + gaussians.noise / (10 * usual))
    return gaussians.means + apart @ gaussians.axes * gains @ gaussians.axes.T


def _batch(backbone: Backbone, pixels: Tensor) -> int:
    side = pixels.shape[-1]
    return max(PIXELS_AT_ONCE // max(side, backbone.side(side)) ** 2, 1)


def _deviations(moments: Tensor) -> Tensor:
    mean, square = moments.unbind(1)
    return torch.stack([mean, ((square - mean.square()).clamp(min=0) + 1e-4).sqrt()], 1)


def _zoomed(pixels: Tensor, strength: float, draws: torch.Generator) -> Tensor:
    """Never mirrored: the sums are of unmirrored images, so shoes would have to point both ways."""
    zoom, turn, across, down = strength * (2 * torch.rand(4, len(pixels), generator=draws) - 1)
    cos, sin = zoom.exp() * turn.cos(), zoom.exp() * turn.sin()
    matrices = torch.stack([cos, -sin, across / 2, sin, cos, down / 2], 1).view(-1, 2, 3)
    grid = F.affine_grid(send(matrices, pixels.device), list(pixels.shape), align_corners=False)
    return F.grid_sample(pixels, grid, padding_mode="reflection", align_corners=False)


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
