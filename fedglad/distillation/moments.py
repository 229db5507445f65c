"""How far a set's features are from the summed statistics, and how well the head that they define does."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fedglad.core.devices import send
from fedglad.distillation.gaussians import Gaussians
from fedglad.distillation.objectives.ridge import ridge_regression
from fedglad.models.backbones import Backbone

RIDGE, DRAWS = 0.1, 4096
FIRST_LOG_SCALE, SCALE_RATE = 2.0, 0.03


@dataclass(frozen=True)
class Statistics:
    """All that the server knows of the data under one backbone."""

    backbone: Backbone
    gaussians: Gaussians
    textures: list[Tensor]
    """For each of several layers, classes × (mean, mean square) × channels."""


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


class MomentLoss:
    """Scores a batch of the set beside what the other pictures last gave, so memory follows the batch."""

    def __init__(
        self, known: Statistics, stage: Stage, batches: Sequence[Tensor], draws: torch.Generator
    ) -> None:
        gaussians, device = known.gaussians, batches[0].device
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
            self.last = [torch.cat(column) for column in zip(*map(self._measure, batches), strict=True)]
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
            loss = loss + stage.texture / len(textures) * (own - real).square().sum() / real.square().sum()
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
        head = ridge_regression(centred, targets, RIDGE)
        each = max(DRAWS // self.classes, 2)
        noise = send(torch.randn(each * self.classes, self.classes, generator=self.draws), device)
        covariance = (spread := self.root.T @ head).T @ spread  # of the logits, which sum to zero
        spread, _ = torch.linalg.cholesky_ex(covariance + (1e-3 * covariance.diagonal().mean() + 1e-12) * eye)
        logits = ((self.means - centre) @ head).repeat(each, 1) + noise @ spread.T
        labels = torch.arange(self.classes, device=device).repeat(each)
        # A learner's scale is free, so it follows the best one.
        by_scale = F.cross_entropy(logits.detach() * self.log_scale.exp(), labels)
        (slope,) = torch.autograd.grad(by_scale, self.log_scale)
        self.log_scale.data -= SCALE_RATE * slope.sign()
        return F.cross_entropy(logits * self.log_scale.detach().exp(), labels)


def _emphasised(gaussians: Gaussians, strength: float) -> Tensor:
    """A network that has few images to learn from misses faint differences. Noise would be stressed too."""
    usual, apart = gaussians.variances.mean() + 1e-12, gaussians.means - gaussians.means.mean(0)
    gains = strength / (1 + gaussians.variances / (3 * usual)) / (1 + gaussians.noise / (10 * usual))
    return gaussians.means + apart @ gaussians.axes * gains @ gaussians.axes.T


def _deviations(moments: Tensor) -> Tensor:
    mean, square = moments.unbind(1)
    return torch.stack([mean, ((square - mean.square()).clamp(min=0) + 1e-4).sqrt()], 1)
