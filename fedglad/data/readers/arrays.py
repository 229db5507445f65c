"""Arrays of images and labels in a NumPy .npz or a PyTorch .pt file."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fedglad.config.data import SourceSettings
from fedglad.core.errors import InputError
from fedglad.data import names
from fedglad.data.cache import IN_MEMORY_BYTES, kept_copy
from fedglad.data.columns import Columns
from fedglad.data.readers.pickles import load_torch
from fedglad.data.readers.values import are_attributes, array_part, as_array, channels_last
from fedglad.data.source import ArrayImages, Part, Role, some
from fedglad.data.tree import READ_ERRORS, open_zip
from fedglad.events import Listener, Notice, ignore

_WORDS = {"x": "y", "images": "labels", "data": "targets"}
"""The word for labels that goes with each word for images."""
_CLASS_KEYS = ("classes", "class_names", "attributes")


def is_array_file(name: str) -> bool:
    return name.lower().endswith((".npz", ".pt", ".pth"))


def read_arrays(
    path: Path, listener: Listener = ignore, role: Role = Role.TRAIN, settings: SourceSettings | None = None
) -> list[Part]:
    """`role` is that of images whose name gives none."""
    arrays = _read_npz(path) if path.suffix.lower() == ".npz" else _read_pt(path)
    label_keys = {key: other for key in arrays if (other := _label_key(key))}
    bare = [key for key in _WORDS if key in arrays][:1]
    roles = names.splits_among([key for key in label_keys if _is_paired(key, label_keys, arrays)], path)
    if Role.TRAIN not in roles.values():
        roles = dict.fromkeys(bare, role) | roles
    if not roles:
        raise InputError(
            f"{path} holds {some(list(arrays)) or 'no named arrays'}. Save x_train and y_train, "
            "with x_test and y_test if you have them, or just images and labels."
        )
    classes = next((as_array(arrays[key]).ravel().tolist() for key in _CLASS_KEYS if key in arrays), None)
    labels = {key: as_array(arrays[label_keys[key]]) for key in roles if label_keys[key] in arrays}
    multi_label = any(map(are_attributes, labels.values()))
    parts = []
    for key in sorted(roles, key=roles.__getitem__):
        title = f"{path}/{key}"
        if key in labels:
            parts.append(array_part(roles[key], arrays[key], labels[key], classes, title, multi_label))
        else:
            pixels = channels_last(as_array(arrays[key]), title)
            refusal = f"{path} has {key} but no {label_keys[key]}. Save the labels under that name."
            parts.append(Part.without_labels(roles[key], ArrayImages(title, pixels), len(pixels), refusal))
    used = {*roles, *(label_keys[key] for key in roles), *_CLASS_KEYS}
    rest = {key: as_array(value) for key, value in arrays.items() if key not in used}
    if unused := [key for key, array in rest.items() if array.ndim > 2]:
        listener(Notice(f"Not used in {path}, as in none of the splits: {some(unused)}."))
    if settings is None or len(parts) > 1:
        return parts
    cells = {key: x.astype(str).tolist() for key, x in rest.items() if x.shape == parts[0].labels.shape[:1]}
    return Columns(str(path), cells, settings).divide(parts[0], listener)


def _label_key(key: str) -> str | None:
    """That of the labels, if `key` names images: y_train for x_train."""
    steps = key.split("_")
    return "_".join(_WORDS.get(step, step) for step in steps) if not _WORDS.keys().isdisjoint(steps) else None


def _is_paired(key: str, label_keys: Mapping[str, str], arrays: Mapping[str, Any]) -> bool:
    return label_keys[key] in arrays or as_array(arrays[key]).ndim > 2


def _read_pt(path: Path) -> dict[str, Any]:
    content = load_torch(path)
    if isinstance(content, tuple | list) and len(content) == 2:
        return {"images": content[0], "labels": content[1]}
    return {str(key).lower(): value for key, value in content.items()} if isinstance(content, Mapping) else {}


def _read_npz(path: Path) -> dict[str, Any]:
    arrays = {}
    with open_zip(path) as archive:
        for member in archive.infolist():
            key = member.filename.lower().removesuffix(".npy")
            try:
                arrays[key] = _read_npy(path, archive, member)
            except (*READ_ERRORS, ValueError, MemoryError) as error:
                if key in _CLASS_KEYS or not {*_WORDS, *_WORDS.values()}.isdisjoint(key.split("_")):
                    objects = "it holds Python objects. Save numbers, or text with .astype(str)"
                    why = objects if "object" in str(error).lower() else str(error).rstrip(".")
                    raise InputError(f"Cannot read {key} in {path}: {why}.") from None
    return arrays


def _read_npy(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    with archive.open(member) as file:
        if member.file_size <= IN_MEMORY_BYTES:
            return np.lib.format.read_array(file)
        return np.lib.format.open_memmap(kept_copy(path, member.filename, file), "c")
