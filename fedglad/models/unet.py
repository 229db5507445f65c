"""A small U-Net that is told the noise level and, if it has classes, the class."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

PATCH = 2
"""Squares of this side become channels, which makes every convolution four times cheaper."""
SMALLEST_SIDE = 4
GROUPS = 8
FREQUENCIES = 16


class UNet(nn.Module):
    """One residual block down and one up at each size, with `width` channels at the top, then twice that."""

    def __init__(self, channels: int, side: int, width: int, classes: int) -> None:
        super().__init__()
        context = 4 * width
        self.frequencies = nn.Buffer(torch.logspace(0, 2, FREQUENCIES, device="cpu"), persistent=False)
        self.level = nn.Sequential(
            nn.Linear(2 * FREQUENCIES, context), nn.SiLU(), nn.Linear(context, context)
        )
        self.label = nn.Embedding(classes, context) if classes else None
        self.stem = nn.Conv2d(channels * PATCH**2, width, 3, padding=1)
        widths = [width] + [2 * width] * int(math.log2(side / PATCH / SMALLEST_SIDE))
        entering = [width, *widths[:-1]]
        self.down = nn.ModuleList(_Block(a, b, context) for a, b in zip(entering, widths, strict=True))
        self.middle = _Block(widths[-1], widths[-1], context)
        self.narrow = nn.ModuleList(
            nn.Conv2d(a, b, 1) for a, b in zip(widths[:0:-1], widths[-2::-1], strict=True)
        )
        self.up = nn.ModuleList(_Block(size, size, context) for size in widths[-2::-1])
        self.head = nn.Sequential(
            nn.GroupNorm(GROUPS, width),
            nn.SiLU(),
            _zeroed(nn.Conv2d(width, channels * PATCH**2, 3, padding=1)),
        )

    def forward(self, images: Tensor, levels: Tensor, class_ids: Tensor | None = None) -> Tensor:
        """`levels` run from 0, clean, to 1, pure noise."""
        angles = levels[:, None] * self.frequencies
        context = self.level(torch.cat([angles.sin(), angles.cos()], 1))
        context = F.silu(context if self.label is None else context + self.label(class_ids))

        x = self.stem(F.pixel_unshuffle(images, PATCH))
        skips: list[Tensor] = []
        for block in self.down:
            x = block(F.avg_pool2d(x, 2) if skips else x, context)
            skips.append(x)
        x = self.middle(skips.pop(), context)
        for narrow, block in zip(self.narrow, self.up, strict=True):
            x = block(F.interpolate(narrow(x), scale_factor=2.0) + skips.pop(), context)
        return F.pixel_shuffle(self.head(x), PATCH)


class _Block(nn.Module):
    def __init__(self, entering: int, leaving: int, context: int) -> None:
        super().__init__()
        self.first = nn.Sequential(
            nn.GroupNorm(GROUPS, entering), nn.SiLU(), nn.Conv2d(entering, leaving, 3, padding=1)
        )
        self.context = nn.Linear(context, leaving)
        self.second = nn.Sequential(
            nn.GroupNorm(GROUPS, leaving), nn.SiLU(), _zeroed(nn.Conv2d(leaving, leaving, 3, padding=1))
        )
        self.shortcut = nn.Identity() if entering == leaving else nn.Conv2d(entering, leaving, 1)

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        return self.shortcut(x) + self.second(self.first(x) + self.context(context)[..., None, None])


def _zeroed(layer: nn.Conv2d) -> nn.Conv2d:
    """So that a block starts as its shortcut."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer
