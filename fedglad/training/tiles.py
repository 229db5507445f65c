"""Several small pictures in one stored image (Kim et al., 2022). Tiles run in rows from the top left."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fedglad.core.devices import send


def unpack_tiles(images: Tensor, tiles: int, which: Tensor | None = None) -> Tensor:
    """Each image's tiles in turn, or only tile `which[i]` of image i, enlarged bilinearly to full size."""
    if tiles == 1:
        return images
    count, channels, side, _ = images.shape
    across = math.isqrt(tiles)
    small = side // across
    pieces = images.reshape(count, channels, across, small, across, small).permute(0, 2, 4, 1, 3, 5)
    pieces = pieces.reshape(count * tiles, channels, small, small)
    if which is not None:
        pieces = pieces[send(torch.arange(count) * tiles + which, images.device)]
    return F.interpolate(pieces, size=side, mode="bilinear")


def pack_tiles(images: Tensor, tiles: int) -> Tensor:
    """Shrink each run of `tiles` images into one image."""
    if tiles == 1:
        return images
    _, channels, side, _ = images.shape
    across = math.isqrt(tiles)
    pieces = F.avg_pool2d(images, across).reshape(
        -1, across, across, channels, side // across, side // across
    )
    return pieces.permute(0, 3, 1, 4, 2, 5).reshape(-1, channels, side, side)
