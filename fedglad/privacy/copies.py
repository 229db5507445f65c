"""Whether a picture copies a training image.

Nearness alone cannot tell: a blurred copy is further from its original than a mean of five trousers is from
each of them. But a mean is explained better by several images than by any one, and a copy is not. So a
picture is fitted twice, by its nearest image and by a few of the others, and the errors are compared.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fedglad.data.duplicates import duplicate_ids

SIDE = 16
"""Images are compared at this size at most, so that blur and fine noise hide nothing."""
OTHERS = 4
COPY_RATIO = 0.8

_VALUES_AT_ONCE = 1 << 23
_TINY = 1e-4


@dataclass(frozen=True)
class Matches:
    """An entry for each picture, on the CPU."""

    nearest: Tensor
    """The place of the image that explains it best."""
    ratio: Tensor
    """The error that this image leaves, over the error that `OTHERS` other images leave together."""
    likeness: Tensor
    """Its correlation with that image."""

    @property
    def copies(self) -> Tensor:
        return self.ratio < COPY_RATIO


class CopyDetector:
    """It keeps a thumbnail of each training image. Duplicates count as one."""

    def __init__(self, batches: Iterable[Tensor]) -> None:
        """From N×C×H×W pixels, 0 black and 1 white, on any device."""
        levels = torch.cat([(_shrunk(batch, SIDE) * 255).round().byte() for batch in batches])
        self._places = duplicate_ids(levels).unique()
        self._levels = levels[self._places]

    def compare(self, pictures: Tensor) -> Matches:
        """`pictures` are pixels too. They may be smaller, as tiles are, or mirrored, paler or brighter."""
        pictures = _shrunk(pictures, self._levels.shape[2])
        images = _directions(_shrunk(self._levels / 255, pictures.shape[2]))
        both_ways = _directions(torch.cat([pictures, pictures.flip(3)]))
        chunks = both_ways.split(max(_VALUES_AT_ONCE // len(images), 1))
        nearest, ratios, likeness = (
            torch.cat(parts).view(2, -1)
            for parts in zip(*(_fit(chunk, images) for chunk in chunks), strict=True)
        )
        ratio, way = ratios.min(0)
        nearest, likeness = (values.gather(0, way[None])[0] for values in (nearest, likeness))
        return Matches(self._places[nearest], ratio, likeness)


def _fit(pictures: Tensor, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The others are chosen greedily, by orthogonal matching pursuit. All rows are unit vectors or zero."""
    likeness, nearest = (pictures @ images.T).max(1)
    alone = (pictures - likeness[:, None] * images[nearest]).norm(dim=1)
    # An image that is more like the nearest than the picture is, is no alternative to it.
    barred = images[nearest] @ images.T >= likeness[:, None] - _TINY**2
    barred[torch.arange(len(pictures)), nearest] = True
    rest = pictures
    basis: list[Tensor] = []
    for _ in range(OTHERS):
        score, chosen = (rest @ images.T).masked_fill_(barred, 0).max(1)
        other = images[chosen] * (score > _TINY)[:, None]
        for earlier in basis:
            other = _without(other, earlier)
        basis.append(F.normalize(other, eps=_TINY))
        rest = _without(rest, basis[-1])
    return nearest, (alone + _TINY) / (rest.norm(dim=1) + _TINY), likeness


def _without(rows: Tensor, directions: Tensor) -> Tensor:
    return rows - torch.linalg.vecdot(rows, directions)[:, None] * directions


def _shrunk(pixels: Tensor, side: int) -> Tensor:
    return F.adaptive_avg_pool2d(pixels.detach().cpu().float().clamp(0, 1), min(side, pixels.shape[2]))


def _directions(pixels: Tensor) -> Tensor:
    """Without brightness and contrast, so that a dot product is a correlation."""
    return F.normalize((pixels - pixels.mean((2, 3), keepdim=True)).flatten(1), eps=_TINY)
