"""CIFAR-10 and CIFAR-100, in their Python and binary versions."""

from dataclasses import dataclass
from posixpath import basename
from typing import Any

import numpy as np

from fedglad.core.errors import InputError
from fedglad.data.readers.pickles import Placeholder, unpickle
from fedglad.data.readers.values import array_part
from fedglad.data.source import Part, Role, some
from fedglad.data.tree import READ_ERRORS, Tree

MAX_BYTES = 512 << 20
_SHAPE = (3, 32, 32)
_IMAGE_BYTES = 3072


@dataclass(frozen=True)
class _Version:
    train: tuple[str, ...]
    test: str
    names: str
    label_bytes: int | None = None
    """In a binary version, the bytes before each image, of which the last is its class."""


_VERSIONS = (
    _Version(tuple(f"data_batch_{n}" for n in range(1, 6)), "test_batch", "batches.meta"),
    _Version(tuple(f"data_batch_{n}.bin" for n in range(1, 6)), "test_batch.bin", "batches.meta.txt", 1),
    _Version(("train",), "test", "meta"),
    _Version(("train.bin",), "test.bin", "fine_label_names.txt", 2),
)
_BY_FIRST_FILE = {version.train[0]: version for version in _VERSIONS}


def is_cifar(name: str) -> bool:
    return basename(name) in _BY_FIRST_FILE


def read_cifar(tree: Tree) -> list[Part]:
    first, *others = filter(is_cifar, tree.stamps)
    if others:
        raise InputError(
            f"{tree.path} holds several sets of CIFAR batches: {some([first, *others])}. "
            "Give a folder with only one."
        )
    version = _BY_FIRST_FILE[basename(first)]
    folder = first.removesuffix(version.train[0])
    batches = dict.fromkeys(version.train, Role.TRAIN) | {version.test: Role.TEST}
    if missing := [name for name in (*batches, version.names) if folder + name not in tree.stamps]:
        raise InputError(
            f"{tree.where(folder)} lacks {some(missing)}. Give the whole CIFAR folder or archive."
        )
    name, contents = version.names, []
    try:
        classes = _class_names(tree.read(folder + name, MAX_BYTES), version)
        for name in batches:
            contents.append(_batch(tree.read(folder + name, MAX_BYTES), version))
    except (*READ_ERRORS, ValueError) as error:
        raise InputError(f"Cannot read {tree.where(folder + name)}: {error}. Get the file again.") from None
    return [
        array_part(role, images, labels, classes, tree.where(folder + name))
        for (name, role), (images, labels) in zip(batches.items(), contents, strict=True)
    ]


def _class_names(content: bytes, version: _Version) -> list[Any]:
    if version.label_bytes:
        return content.decode("utf-8-sig").split()
    return _list_under(_unpickle(content), "fine_label_names", "label_names")


def _batch(content: bytes, version: _Version) -> tuple[np.ndarray, Any]:
    if version.label_bytes:
        if len(content) % (version.label_bytes + _IMAGE_BYTES):
            raise ValueError("it ends in the middle of an image")
        records = np.frombuffer(content, np.uint8).reshape(-1, version.label_bytes + _IMAGE_BYTES)
        return records[:, version.label_bytes :].reshape(-1, *_SHAPE), records[:, version.label_bytes - 1]
    batch = _unpickle(content)
    match batch.get("data"):
        case Placeholder(state=(_, _, Placeholder(arguments=(b"u1" | "u1", *_)), by_columns, bytes(raw))):
            rows = np.frombuffer(raw, np.uint8).reshape(-1, _IMAGE_BYTES, order="F" if by_columns else "C")
            return rows.reshape(-1, *_SHAPE), _list_under(batch, "fine_labels", "labels")
    raise ValueError("it holds no array of bytes called data")


def _list_under(content: dict[str, Any], *keys: str) -> list[Any]:
    for key in keys:
        if isinstance(values := content.get(key), list) and all(
            isinstance(v, int | bytes | str) for v in values
        ):
            return values
    raise ValueError(f"it holds no list called {keys[-1]}")


def _unpickle(content: bytes) -> dict[str, Any]:
    try:
        loaded = unpickle(content)
        return {key.decode() if isinstance(key, bytes) else key: value for key, value in loaded.items()}
    except Exception:  # a damaged pickle can raise anything
        raise ValueError("it is damaged, or not a CIFAR batch") from None
