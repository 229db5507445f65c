"""Differentiable Siamese augmentation (Zhao and Bilen, 2021).

Each family is a function of N×C×H×W images and N×3 uniform numbers in [0, 1), one row per image.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from fedglad.core.devices import send
from fedglad.core.errors import InputError, suggestion

_MAX_SHIFT = 1 / 8
_CUTOUT = 1 / 2
_MAX_SCALE = 1.2
_MAX_ANGLE = math.radians(15)


@dataclass(frozen=True)
class Draw:
    """One family, and several sets of its parameters."""

    family: str | None
    """None leaves images as they are."""
    uniforms: Tensor

    def apply(self, images: Tensor, rows: Tensor | None = None) -> Tensor:
        """Transform image i with parameter set `rows[i]`, or with set i if there are no `rows`."""
        if self.family is None:
            return images
        uniforms = send(self.uniforms, images.device)
        if rows is not None:
            uniforms = uniforms[send(rows, images.device)]
        if len(uniforms) != len(images):
            raise ValueError(f"There are {len(uniforms)} parameter sets for {len(images)} images.")
        return _FAMILIES[self.family](images, uniforms).to(images.dtype)


@dataclass(frozen=True)
class Augmentation:
    families: tuple[str, ...]

    @classmethod
    def parse(cls, strategy: str, *, flip: bool) -> "Augmentation":
        """Read family names joined by "_", or "none". `flip=False` is for data that a mirror would change."""
        names = strategy.strip().lower().split("_")
        if names == ["none"]:
            return cls(())
        for name in names:
            if name not in _FAMILIES:
                raise InputError(
                    f"There is no augmentation called {name!r}.{suggestion(name, _FAMILIES)} "
                    f"Give any part of {'_'.join(_FAMILIES)}, or none."
                )
        return cls(tuple(name for name in _FAMILIES if name in names and (flip or name != "flip")))

    def draw(self, count: int, generator: torch.Generator) -> Draw:
        """Pick one family and `count` sets of its parameters."""
        if not self.families:
            return Draw(None, torch.empty(count, 0))
        family = self.families[int(torch.randint(len(self.families), (), generator=generator))]
        return Draw(family, torch.rand(count, 3, generator=generator))

    def __call__(self, images: Tensor, generator: torch.Generator) -> Tensor:
        """Transform each image with parameters of its own."""
        return self.draw(len(images), generator).apply(images)


def _color(images: Tensor, uniforms: Tensor) -> Tensor:
    brightness, saturation, contrast = uniforms[:, :, None, None, None].unbind(1)
    if images.shape[1] > 1:
        grey = images.mean(1, keepdim=True)
        images = grey + (images - grey) * (2 * saturation)
    mean = images.mean((1, 2, 3), keepdim=True)
    return images * (contrast + 0.5) + (mean * (0.5 - contrast) + (brightness - 0.5))


def _crop(images: Tensor, uniforms: Tensor) -> Tensor:
    height, width = images.shape[2:]
    reach_y, reach_x = (int(side * _MAX_SHIFT + 0.5) for side in (height, width))
    y = _positions(height, images) + (uniforms[:, :1] * (2 * reach_y + 1)).long()
    x = _positions(width, images) + (uniforms[:, 1:2] * (2 * reach_x + 1)).long()
    padded = F.pad(images, (reach_x, reach_x, reach_y, reach_y))
    return _take(padded, y[:, :, None] * padded.shape[3] + x[:, None, :])


def _shift(images: Tensor, uniforms: Tensor) -> Tensor:
    """Half a crop's reach, with the edge repeated: a blank border is a feature that no test image has."""
    y, x = (
        (_positions(side, images) + (uniform[:, None] * (2 * (side // 16) + 1)).long() - side // 16).clamp(
            0, side - 1
        )
        for side, uniform in zip(images.shape[2:], uniforms.T, strict=False)
    )
    return _take(images, y[:, :, None] * images.shape[3] + x[:, None, :])


def _cutout(images: Tensor, uniforms: Tensor) -> Tensor:
    def covered(side: int, uniform: Tensor) -> Tensor:
        size = int(side * _CUTOUT + 0.5)
        centre = (uniform * (side + 1 - size % 2)).long()
        offset = _positions(side, images) - (centre - size // 2)
        return ((offset >= 0) & (offset < size)).to(images.dtype)

    rows, columns = covered(images.shape[2], uniforms[:, :1]), covered(images.shape[3], uniforms[:, 1:2])
    return images * (1 - rows[:, None, :, None] * columns[:, None, None, :])


def _flip(images: Tensor, uniforms: Tensor) -> Tensor:
    return torch.where(uniforms[:, 0, None, None, None] < 0.5, images.flip(3), images)


def _scale(images: Tensor, uniforms: Tensor) -> Tensor:
    y, x, _ = (1 / _MAX_SCALE + uniforms * (_MAX_SCALE - 1 / _MAX_SCALE)).unbind(1)
    zero = torch.zeros_like(x)
    return _warp(images, torch.stack([x, zero], 1), torch.stack([zero, y], 1))


def _rotate(images: Tensor, uniforms: Tensor) -> Tensor:
    angle = (2 * uniforms[:, 0] - 1) * _MAX_ANGLE
    cos, sin, aspect = angle.cos(), angle.sin(), images.shape[3] / images.shape[2]
    return _warp(images, torch.stack([cos, sin * aspect], 1), torch.stack([-sin / aspect, cos], 1))


def _warp(images: Tensor, across: Tensor, down: Tensor) -> Tensor:
    """Resample bilinearly about the centre. `across` and `down` are where the output's axes point."""
    x, y = ((2 * _positions(side, images) + 1) / side - 1 for side in (images.shape[3], images.shape[2]))
    grid = across[:, :, None, None] * x + down[:, :, None, None] * y[:, None]
    precise = torch.promote_types(images.dtype, grid.dtype)
    # Apple's GPUs have no kernel for the backward pass.
    place = "cpu" if images.requires_grad and not images.is_cuda else images.device
    inputs = images.to(place, precise), grid.permute(0, 2, 3, 1).to(place, precise)
    return F.grid_sample(*inputs, align_corners=False).to(images.device)


def _positions(side: int, images: Tensor) -> Tensor:
    return torch.arange(side, device=images.device)


def _take(images: Tensor, pixels: Tensor) -> Tensor:
    """Every channel's values at N×H×W flat pixel indices."""
    index = pixels.flatten(1)[:, None].expand(-1, images.shape[1], -1)
    return images.flatten(2).gather(2, index).unflatten(2, pixels.shape[1:])


_FAMILIES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "color": _color,
    "crop": _crop,
    "cutout": _cutout,
    "flip": _flip,
    "scale": _scale,
    "rotate": _rotate,
    "shift": _shift,
}
