"""A synthetic set as class folders of PNG files."""

import re
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor, to_pil_image

from fedglad.core.errors import InputError
from fedglad.runs.grids import as_levels
from fedglad.runs.schemas import fitting_together

LONGEST_NAME_BYTES = 120


def save_pictures(root: Path, pixels: Tensor, labels: Tensor, classes: list[str]) -> dict[str, Any]:
    """Write the files, and return what the manifest says of them."""
    # Numbered, so that sorting the folders gives the labels, and no class name can collide or leave `root`.
    digits = len(str(len(classes) - 1))
    folders = [f"{label:0{digits}d}_{_safe(name)}" for label, name in enumerate(classes)]
    files = [f"{folders[label]}/{row:06d}.png" for row, label in enumerate(labels.tolist())]
    for name, image in zip(files, pixels, strict=True):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        to_pil_image(as_levels(image)).save(root / name)
    return {"folders": folders, "files": dict.fromkeys(files, "png")}


def load_pictures(root: Path, manifest: dict[str, Any]) -> dict[str, Tensor]:
    """The tensors of a PNG export, in the order in which it was written."""
    places = {folder: label for label, folder in enumerate(manifest["folders"])}
    images, labels = [], []
    for name in sorted(manifest["files"], key=lambda name: int(Path(name).stem)):
        folder, file = name.split("/")
        labels.append(places.get(folder, -1))  # the digest will show a stray one
        images.append(
            _load(root / _safe(folder, limit=None) / Path(file).name, manifest["images"]["shape"][1:])
        )
    tensors = {"images": torch.stack(images) / 255, "labels": torch.tensor(labels)}
    if manifest.get("soft_labels"):
        with fitting_together(root, ValueError):  # rows of different lengths
            tensors["soft_labels"] = torch.tensor(manifest["soft_labels"]["values"])
    return tensors


def _load(path: Path, shape: list[int]) -> Tensor:
    try:
        with Image.open(path, formats=["PNG"]) as picture:
            if picture.mode in ("L", "RGB") and [len(picture.mode), *picture.size] == shape:
                return pil_to_tensor(picture)
    except (OSError, SyntaxError, Image.DecompressionBombError):
        pass
    raise InputError(f"{path} is missing, damaged or of the wrong size. Export the set again.")


def _safe(name: str, limit: int | None = LONGEST_NAME_BYTES) -> str:
    return re.sub(r"[^\w-]+", "_", name).encode()[:limit].decode(errors="ignore")
