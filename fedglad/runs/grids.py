"""Pictures of image sets."""

from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from torch import Tensor
from torchvision.transforms.functional import to_pil_image
from torchvision.utils import make_grid

from fedglad.core.files import PNG_KIND, atomic_path

GAP = 2
SMALLEST_CELL = 64
SAMPLES = "fedglad samples"
"""The kind of a generator's samples, which the next samples may replace."""


def as_levels(pixels: Tensor) -> Tensor:
    """Bytes, from values with 0 for black and 1 for white."""
    return (pixels.float().clamp(0, 1) * 255).round().byte()


def contact_sheet(images: Tensor, columns: int, zoom: int = 1, gap: int = GAP) -> Image.Image:
    """N×C×H×W images, 0 black and 1 white, in rows on white."""
    enlarged = as_levels(images.detach().cpu()).repeat_interleave(zoom, 2).repeat_interleave(zoom, 3)
    sheet = make_grid(enlarged, columns, gap, pad_value=255)
    if len(images) == 1:  # which make_grid returns bare
        sheet = F.pad(sheet, [gap] * 4, value=255)
    return to_pil_image(sheet[: images.shape[1]])


def save_grid(images: Tensor, path: Path, columns: int, kind: str | None = None) -> None:
    """Write a contact sheet as a PNG of this `kind`. Small images are enlarged by a whole factor."""
    text = PngInfo()
    if kind:
        text.add_text(PNG_KIND, kind)
    with atomic_path(path) as scratch:
        sheet = contact_sheet(images, columns, max(SMALLEST_CELL // images.shape[2], 1))
        sheet.save(scratch, format="PNG", pnginfo=text)


def spread_evenly(count: int, most: int) -> Tensor:
    """At most `most` of `count` places, evenly spaced."""
    shown = min(count, most)
    return torch.arange(shown) * count // shown


def save_class_grid(images: Tensor, labels: Tensor, path: Path, columns: int = 16) -> None:
    """A row for each class that has images, with up to `columns` of them taken evenly from the set.

    One image a class is laid out in rows of ten.
    """
    members = [images[labels == label] for label in labels.unique()]
    columns = min(columns, max(len(row) for row in members))
    cells = torch.ones(len(members), columns, *images.shape[1:])
    for cell_row, row in zip(cells, members, strict=True):
        cell_row[: len(row)] = row[spread_evenly(len(row), columns)]
    save_grid(cells.flatten(0, 1), path, columns if columns > 1 else min(len(cells), 10))
