"""Pictures of image sets."""

import math
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from fedglad.core.files import atomic_path

GAP = 2
SMALLEST_CELL = 64


def as_levels(pixels: Tensor) -> Tensor:
    """Bytes, from values with 0 for black and 1 for white."""
    return (pixels.float().clamp(0, 1) * 255).round().byte()


def as_picture(levels: Tensor) -> Image.Image:
    """From C×H×W bytes."""
    return Image.fromarray(levels.permute(1, 2, 0).squeeze(2).numpy())


def contact_sheet(images: Tensor, columns: int, zoom: int = 1, gap: int = GAP) -> Image.Image:
    """N×C×H×W images, 0 black and 1 white, in rows on white."""
    count, channels, side, _ = images.shape
    step = side * zoom + gap
    sheet = torch.full((channels, math.ceil(count / columns) * step + gap, columns * step + gap), 255).byte()
    for index, image in enumerate(as_levels(images.detach().cpu())):
        top, left = (gap + step * place for place in divmod(index, columns))
        enlarged = image.repeat_interleave(zoom, 1).repeat_interleave(zoom, 2)
        sheet[:, top : top + step - gap, left : left + step - gap] = enlarged
    return as_picture(sheet)


def save_grid(images: Tensor, path: Path, columns: int) -> None:
    """Write a contact sheet as a PNG. Small images are enlarged by a whole factor."""
    with atomic_path(path) as scratch:
        contact_sheet(images, columns, max(SMALLEST_CELL // images.shape[2], 1)).save(scratch, format="PNG")


def spread_evenly(count: int, most: int) -> Tensor:
    """At most `most` of `count` places, evenly spaced."""
    shown = min(count, most)
    return torch.arange(shown) * count // shown


def save_class_grid(images: Tensor, labels: Tensor, path: Path, columns: int = 16) -> None:
    """A row for each class that has images, with up to `columns` of them taken evenly from the set."""
    members = [images[labels == label] for label in labels.unique()]
    columns = min(columns, max(len(row) for row in members))
    cells = torch.ones(len(members), columns, *images.shape[1:])
    for cell_row, row in zip(cells, members, strict=True):
        cell_row[: len(row)] = row[spread_evenly(len(row), columns)]
    save_grid(cells.flatten(0, 1), path, columns)
