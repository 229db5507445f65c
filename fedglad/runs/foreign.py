"""Synthetic sets that other programs wrote: tensors with no manifest, or a folder of pictures a class."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedglad.config.data import DataSettings
from fedglad.core.errors import InputError
from fedglad.data.loading import load_training_data
from fedglad.data.names import is_image
from fedglad.data.readers.pickles import load_torch
from fedglad.data.source import some
from fedglad.data.tree import TAR_SUFFIXES, open_tree
from fedglad.events import Listener, Notice
from fedglad.runs.stored import StoredSet
from fedglad.runs.tensors import load_tensor, load_tensors
from fedglad.training.examples import ImageSet

_PAIRED = re.compile(r"(?:images|labels)(?P<undone>_zca)?(?P<ending>.*\.pth?)")
"""MTT and GLaD save each tensor alone. Beside whitened images, MTT saves images_zca, with that undone."""
_KEYS = (("images", "labels"), ("image_syn", "label_syn"), ("x", "y"), ("data", "label"), ("data", "targets"))


def tensor_pair(path: Path) -> list[Path]:
    """The files of the images and of the labels, if `path` is named like one of them."""
    if (named := _PAIRED.fullmatch(path.name)) is None:
        return []
    images = f"images{named['undone'] or ''}{named['ending']}"
    return [path.with_name(images), path.with_name(f"labels{named['ending']}")]


def read_foreign(path: Path, number: int | None, listener: Listener) -> StoredSet:
    """`number` chooses among the sets of a file that has several, from 1."""
    if path.is_dir() or path.name.lower().endswith((".zip", *TAR_SUFFIXES)):
        sets = [_read_folder(path, listener)]
    elif (pair := tensor_pair(path)) and all(file.is_file() for file in pair):
        sets = [_read_pair(*pair)]
    else:
        sets = [_of_tensors(path, *tensors) for tensors in _pairs_in(path)]
    if len(sets) == 1 and number is not None:
        raise InputError(
            f"{path} is a single set. Only a run's folder has rounds and clients to choose from."
        )
    if not 1 <= (number or 1) <= len(sets):
        raise InputError(f"{path} holds {len(sets)} sets. Choose a --round from 1 to {len(sets)}.")
    if len(sets) > 1 and number is None:
        listener(Notice(f"{path} holds {len(sets)} sets, and this is the first. --round chooses another."))
    return sets[(number or 1) - 1]


def _read_folder(path: Path, listener: Listener) -> StoredSet:
    saved = [file for file in sorted(path.glob("images*.pt*")) if "_zca" not in file.name]
    if chosen := [file for file in saved if file.stem == "images_best"] or saved:
        if len(chosen) > 1:
            raise InputError(f"{path} has no images_best.pt. Give one of: {some([x.name for x in saved])}.")
        return read_foreign(chosen[0], None, listener)
    if not any("/" in name and is_image(name) for name in open_tree(path).stamps):
        raise _no_set(path)
    pictures = load_training_data(DataSettings(data_path=path), listener)
    images = ImageSet(pictures.train.images / 255, pictures.train.labels)
    return StoredSet(path, images, False, folders=pictures.classes)


def _read_pair(images: Path, labels: Path) -> StoredSet:
    stored = _of_tensors(images, load_tensor(images), load_tensor(labels))
    if images.name.startswith("images_zca"):
        return replace(stored, normalised=False)
    return replace(
        stored, whitened=images.with_name(images.name.replace("images", "images_zca", 1)).is_file()
    )


def _pairs_in(path: Path) -> list[tuple[Tensor, Tensor]]:
    suffix, content = path.suffix.lower().lstrip("."), None
    if suffix in ("npz", "safetensors", "pt", "pth"):
        content = load_torch(path) if suffix.startswith("pt") else load_tensors(path, suffix)
    candidates: list[Any] = [content]
    if isinstance(content, dict):
        if "soft_labels" in content:
            raise InputError(
                f"{path} is an export that has lost its manifest. Put the .json file back beside it."
            )
        candidates = [[content.get(key) for key in keys] for keys in _KEYS]
        if isinstance(content.get("data"), list | tuple):  # DatasetCondensation has a pair an experiment
            candidates = [*content["data"], content["data"]]
    pairs = [
        (pair[0].detach(), pair[1].detach())
        for pair in candidates
        if isinstance(pair, list | tuple) and len(pair) == 2 and all(isinstance(x, Tensor) for x in pair)
    ]
    if not pairs and isinstance(content, Tensor) and (files := tensor_pair(path)):
        absent = next(file for file in files if not file.is_file())
        raise InputError(f"{path} is half of a set. Put {absent.name} beside it.")
    if not pairs:
        raise _no_set(path)
    return pairs


def _no_set(path: Path) -> InputError:
    return InputError(
        f"Found no synthetic set at {path}. Give a run's folder, an export, an images_best.pt beside its "
        "labels_best.pt, a file with tensors of images and labels, or a folder of pictures for each class."
    )


def _of_tensors(path: Path, images: Tensor, labels: Tensor) -> StoredSet:
    images = images / 255 if images.dtype == torch.uint8 else images.float()
    normalised = bool(((images < 0) | (images > 1)).any())
    classes, soft_labels = _labels(path, labels)
    return StoredSet(path, ImageSet(images.contiguous(), classes, 1, soft_labels), normalised)


def _labels(path: Path, labels: Tensor) -> tuple[Tensor, Tensor | None]:
    """Classes, and probabilities if there are more than one-hot rows. Other rows are taken as logits."""
    if labels.ndim == 2 and labels.shape[1] > 1:
        rows = labels.float()
        if (rows < 0).any() or not torch.allclose(rows.sum(1), torch.ones(()), atol=1e-2):
            rows = rows.softmax(1)
        return rows.argmax(1), None if (rows.amax(1) == 1).all() else rows[:, None]
    if (labels != labels.long()).any():
        raise InputError(
            f"The labels of {path} are not whole numbers. Save a class, or a row, for each image."
        )
    return labels.long().flatten(), None
