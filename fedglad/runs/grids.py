"""Pictures of image sets."""

import math
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from stylegan_xl.storage import atomic_path

GAP = 2
SMALLEST_CELL = 64


def save_grid(images: Tensor, path: Path, columns: int) -> None:
    """Write N×C×H×W images, 0 black and 1 white, as a PNG. Small images are enlarged by a whole factor."""
    count, channels, side, _ = images.shape
    zoom = max(SMALLEST_CELL // side, 1)
    step = side * zoom + GAP
    sheet = torch.full((math.ceil(count / columns) * step + GAP, columns * step + GAP, channels), 255).byte()
    for index, image in enumerate(images.detach().cpu()):
        top, left = (GAP + step * place for place in divmod(index, columns))
        cell = (image.float().clamp(0, 1) * 255).round().byte().permute(1, 2, 0)
        enlarged = cell.repeat_interleave(zoom, 0).repeat_interleave(zoom, 1)
        sheet[top : top + step - GAP, left : left + step - GAP] = enlarged
    with atomic_path(path) as scratch:
        Image.fromarray(sheet.squeeze(2).numpy()).save(scratch, format="PNG")


def save_class_grid(images: Tensor, labels: Tensor, path: Path, columns: int = 16) -> None:
    """A row for each class that has images, with up to `columns` of them taken evenly from the set."""
    members = [images[labels == label] for label in labels.unique()]
    columns = min(columns, max(len(row) for row in members))
    cells = torch.ones(len(members), columns, *images.shape[1:])
    for cell_row, row in zip(cells, members, strict=True):
        shown = min(len(row), columns)
        cell_row[:shown] = row[torch.arange(shown) * len(row) // shown]
    save_grid(cells.flatten(0, 1), path, columns)
