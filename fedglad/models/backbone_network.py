"""A linear head on a pretrained backbone. Its state holds what is trained, and nothing that is frozen."""

import copy
from collections.abc import Sequence
from typing import Any, Protocol, Self

import torch
from torch import Generator, Tensor, nn

from fedglad.core.errors import InputError
from fedglad.models.backbones import Backbone, blocks
from fedglad.models.names import FineTune, ModelSpec
from fedglad.models.network import Network

FEATURE_NORM = 100
"""Fine-tuning gives features this length, so that one rate suits the trunk and head of any backbone."""


class Levels(Protocol):
    """How a run normalises its images: C×1×1 each."""

    mean: Tensor
    std: Tensor


class Pretrained(Network):
    """Like every network it takes the run's normalised images, and hands them to the backbone as pixels."""

    mean: Tensor
    std: Tensor

    def __init__(self, backbone: Backbone, classes: int, levels: Levels, fine_tune: FineTune = 0) -> None:
        super().__init__()
        self.backbone, self.fine_tune = backbone, fine_tune
        self.register_buffer("mean", levels.mean.to("cpu", copy=True), persistent=False)
        self.register_buffer("std", levels.std.to("cpu", copy=True), persistent=False)
        self.trunk = _tunable(backbone, fine_tune) if fine_tune else None
        self.classifier = nn.Linear(backbone.width, classes)
        # A head needs no symmetry broken, and a random one would send noise back into the trunk.
        nn.init.zeros_(self.classifier.weight)
        nn.init.zeros_(self.classifier.bias)

    def embed(self, x: Tensor, *, fused: bool = False, generator: Generator | None = None) -> Tensor:
        """Rows of features that were computed beforehand pass through as they are."""
        if x.ndim == 2:
            return x
        pixels = x * self.std + self.mean
        if self.trunk is None:
            return self.backbone(pixels)
        return FEATURE_NORM * nn.functional.normalize(self.trunk(self.backbone.prepare(pixels)))

    def description(self, classes: Sequence[str]) -> dict[str, Any]:
        """What its state must be stored with, to be of use later."""
        return {
            "model": ModelSpec(self.backbone.name).label,
            "backbone_sha256": self.backbone.digest,
            "fine_tune": self.fine_tune,
            "classes": list(classes),
        }

    def train(self, mode: bool = True) -> Self:
        """The trunk drops nothing, since it would draw from the global stream."""
        super().train(mode)
        if self.trunk is not None:
            self.trunk.eval()
        return self


class _FixedNorm(nn.Module):
    """A BatchNorm as it was pretrained. Examples stay apart, and there are no statistics to average."""

    scale: Tensor
    shift: Tensor

    def __init__(self, norm: nn.BatchNorm2d) -> None:
        super().__init__()
        assert norm.running_mean is not None and norm.running_var is not None
        scale = (norm.running_var + norm.eps).rsqrt() * (norm.weight if norm.affine else 1)
        shift = (norm.bias if norm.affine else 0) - norm.running_mean * scale
        self.register_buffer("scale", scale.view(-1, 1, 1))
        self.register_buffer("shift", shift.view(-1, 1, 1))
        self.act = getattr(norm, "act", nn.Identity())

    def forward(self, x: Tensor) -> Tensor:
        return self.act(torch.addcmul(self.shift.to(x.dtype), x, self.scale.to(x.dtype)))


def _tunable(backbone: Backbone, fine_tune: FineTune) -> nn.Module:
    """A copy whose only parameters, and only state, are those of its last blocks and of what follows them."""
    trunk = copy.deepcopy(backbone.module).to(memory_format=torch.channels_last)
    for name, layer in list(trunk.named_modules()):
        if isinstance(layer, nn.BatchNorm2d):
            trunk.set_submodule(name, _FixedNorm(layer))
    layers, frozen = list(trunk.modules()), 0
    if fine_tune != "all":
        if fine_tune > len(units := blocks(trunk)):
            raise InputError(
                f"{backbone.name} has {len(units)} blocks, so --fine-tune {fine_tune} is too many. "
                "Give fewer, or --fine-tune all."
            )
        frozen = layers.index(units[-fine_tune])
    for place, layer in enumerate(layers):
        fixed = [*layer.named_buffers(recurse=False)]
        fixed += layer.named_parameters(recurse=False) if place < frozen else ()
        for name, tensor in fixed:
            delattr(layer, name)
            layer.register_buffer(name, tensor.detach(), persistent=False)
    return trunk.requires_grad_(True).eval()
