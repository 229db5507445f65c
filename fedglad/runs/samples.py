"""A generator's samples as a PNG that says what it is, so that the next samples may replace it."""

from pathlib import Path

from PIL.PngImagePlugin import PngInfo
from torch import Tensor

from fedglad.core.files import PNG_KIND, atomic_path
from fedglad.runs.grids import SMALLEST_CELL, contact_sheet

KIND = "fedglad samples"


def save_samples(images: Tensor, path: Path, columns: int) -> None:
    text = PngInfo()
    text.add_text(PNG_KIND, KIND)
    sheet = contact_sheet(images, columns, max(SMALLEST_CELL // images.shape[2], 1))
    with atomic_path(path) as scratch:
        sheet.save(scratch, format="PNG", pnginfo=text)
