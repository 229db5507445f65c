"""A backbone's features of real images, computed once and kept in memory and in the user's cache."""

import contextlib
import hashlib
import threading
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from fedglad.core.devices import has_bfloat16
from fedglad.core.files import atomic_path
from fedglad.data.cache import entry_name, note_use, private_folder
from fedglad.models.backbones import Backbone

BATCH = 32
HELD_BYTES = 256 << 20
FEWEST_STORED = 64
"""Fewer images than this are quick to compute again, and would litter the cache."""

_held: dict[str, Tensor] = {}
_holding = threading.Lock()
_locks: dict[str, threading.Lock] = {}
_digests = WeakTensorKeyDictionary()


def features_of(
    backbone: Backbone, images: Tensor, device: torch.device, each_batch: Callable[[], None] = lambda: None
) -> Tensor:
    """The N×D float32 features of uint8 images, on `device`. `each_batch` may raise, to stop the work."""
    precision = device.type, has_bfloat16(device)
    name = entry_name(backbone.identity, precision, BATCH, tuple(images.shape), _digest(images))
    path = private_folder("features") / f"{name}.safetensors"
    with _locks.setdefault(name, threading.Lock()):  # clients that share a split wait for the first
        if (features := _held.get(name)) is None and (features := _read(path)) is None:
            features = _compute(backbone, images, device, each_batch)
            if len(images) >= FEWEST_STORED:
                _write(path, features)
        if name not in _held:
            note_use(path)
        _hold(name, features)
    return features.to(device, copy=True)


def _digest(images: Tensor) -> str:
    """Remembered until the tensor is changed, since every turn of every client asks."""
    version, digest = _digests.get(images, (None, ""))
    if version != images._version:
        content = hashlib.sha256()
        for batch in images.split(256):
            content.update(batch.cpu().contiguous().numpy())
        _digests[images] = _, digest = images._version, content.hexdigest()
    return digest


def _write(path: Path, features: Tensor) -> None:
    """A full disk costs only time."""
    with contextlib.suppress(OSError), atomic_path(path) as scratch:
        scratch.write_bytes(save({"features": features}))


def _read(path: Path) -> Tensor | None:
    try:
        return load(path.read_bytes())["features"]
    except (OSError, SafetensorError, KeyError):  # absent or damaged
        return None


@torch.no_grad()
def _compute(
    backbone: Backbone, images: Tensor, device: torch.device, each_batch: Callable[[], None]
) -> Tensor:
    features = torch.empty(len(images), backbone.width, device=device)
    for start in range(0, len(images), BATCH):
        each_batch()
        batch = images[start : start + BATCH].to(device) / 255
        # Rounding follows a batch's size, so in a short one, adding an example could change the others.
        padded = F.pad(batch, (0, 0, 0, 0, 0, 0, 0, BATCH - len(batch)))
        features[start : start + BATCH] = backbone(padded)[: len(batch)]
    return features.cpu()


def _hold(name: str, features: Tensor) -> None:
    with _holding:
        _held[name] = features
        while sum(held.nbytes for held in _held.values()) > HELD_BYTES:
            del _held[next(iter(_held))]
