"""Arrays of images and labels in a NumPy .npz or a PyTorch .pt file."""

import math
import struct
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedglad.data.cache import IN_MEMORY_BYTES, map_bytes
from fedglad.data.readers.values import are_attributes, array_part, as_array, channels_last
from fedglad.data.source import ROLE_NAMES, ArrayImages, Part, Role, some
from fedglad.data.tree import READ_ERRORS, open_zip
from fedglad.errors import InputError

MAX_COMPRESSED_ARRAY_BYTES = 8 << 30

_WORDS = (("x", "y"), ("images", "labels"), ("data", "targets"))
_KEYS = {
    (pattern.format(split=split, word=images), pattern.format(split=split, word=labels)): role
    for split, role in ROLE_NAMES.items()
    for pattern in ("{word}_{split}", "{split}_{word}")
    for images, labels in _WORDS
} | dict.fromkeys(_WORDS, Role.TRAIN)
"""The role of each pair of names for images and their labels."""
_CLASS_KEYS = ("classes", "class_names", "attributes")
_KNOWN_KEYS = {key for pair in _KEYS for key in pair}.union(_CLASS_KEYS)


def is_array_file(name: str) -> bool:
    return name.lower().endswith((".npz", ".pt", ".pth"))


def read_arrays(path: Path) -> list[Part]:
    arrays = _read_npz(path) if path.suffix.lower() == ".npz" else _read_pt(path)
    classes = next((as_array(arrays[key]).ravel().tolist() for key in _CLASS_KEYS if key in arrays), None)
    stored_labels = [as_array(arrays[labels]) for _, labels in _KEYS if labels in arrays]
    multi_label = any(map(are_attributes, stored_labels))
    parts: dict[Role, Part] = {}
    for (images, labels), role in _KEYS.items():
        if role in parts or images not in arrays:
            continue
        title = f"{path}/{images}"
        if labels in arrays:
            parts[role] = array_part(role, arrays[images], arrays[labels], classes, title, multi_label)
            continue
        refusal = f"{path} has {images} but no {labels}. Save the labels under that name."
        if stored_labels:
            raise InputError(refusal)
        pixels = channels_last(as_array(arrays[images]), title)
        parts[role] = Part.without_labels(role, ArrayImages(title, pixels), len(pixels), refusal)
    if not parts:
        raise InputError(
            f"{path} holds {some(list(arrays)) or 'no named arrays'}. Save x_train and y_train, "
            "with x_test and y_test if you have them, or just images and labels."
        )
    return [parts[role] for role in sorted(parts)]


def _read_pt(path: Path) -> dict[str, Any]:
    zipped = zipfile.is_zipfile(path)
    if zipped:
        open_zip(path).close()  # for its limit on expansion
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)
    except Exception:  # a damaged pickle can raise anything
        raise InputError(
            f"{path} is damaged, or holds objects that cannot be loaded without running code. "
            'Save plain tensors: torch.save({"images": images, "labels": labels}, path).'
        ) from None
    if isinstance(content, tuple | list) and len(content) == 2:
        return {"images": content[0], "labels": content[1]}
    return {str(key).lower(): value for key, value in content.items()} if isinstance(content, Mapping) else {}


def _read_npz(path: Path) -> dict[str, Any]:
    """Every array's name, with the values of those that are needed."""
    arrays = {}
    with open_zip(path) as archive:
        for member in archive.infolist():
            key = member.filename.lower().removesuffix(".npy")
            try:
                arrays[key] = _read_npy(path, archive, member) if key in _KNOWN_KEYS else None
            except (*READ_ERRORS, ValueError) as error:
                raise InputError(f"Cannot read {key} in {path}: {error}.") from None
    return arrays


def _read_npy(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    npy = np.lib.format
    with archive.open(member) as file:
        read_header = (
            npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        )
        shape, by_columns, dtype = read_header(file)
        size = math.prod(shape) * dtype.itemsize
        if dtype.hasobject:
            raise ValueError("it holds Python objects. Save numbers, or text with .astype(str)")
        if file.tell() + size != member.file_size:
            raise ValueError("its size and its header disagree. Save the file again")
        if member.compress_type == zipfile.ZIP_STORED and size > IN_MEMORY_BYTES:
            raw = _map_member(path, member)[file.tell() :]
        elif size > MAX_COMPRESSED_ARRAY_BYTES:
            raise ValueError(
                f"it is above the limit of {MAX_COMPRESSED_ARRAY_BYTES >> 30} GiB for a compressed array. "
                "Save it with numpy.savez, which has no limit"
            )
        else:
            raw = np.frombuffer(file.read(), np.uint8)
    return raw.view(dtype).reshape(shape, order="F" if by_columns else "C")


def _map_member(path: Path, member: zipfile.ZipInfo) -> np.ndarray:
    """An uncompressed member follows a header of 30 bytes, whose last four give the lengths of two fields."""
    content = map_bytes(path)[member.header_offset :]
    start = 30 + sum(struct.unpack("<HH", content[26:30].tobytes()))
    return content[start : start + member.file_size]
