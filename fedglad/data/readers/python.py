"""Data given from Python: torch Datasets, or images and labels as tensors or arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset, IterableDataset, Subset

from fedglad.core.errors import InputError
from fedglad.data.readers.image_files import pixels_of
from fedglad.data.readers.values import array_part, as_array, channels_last, labelled_part
from fedglad.data.source import Part, Role, Source, held_out
from fedglad.events import Listener, Progress

Array = torch.Tensor | np.ndarray
Labelled = Dataset | tuple[Array, Array | Sequence[int] | Sequence[str]]
"""A Dataset of (image, label) pairs, or (images, labels)."""
Splits = Labelled | tuple[Labelled, ...]
"""Training data alone, (train, test) or (train, validation, test)."""
Clients = Sequence[Splits] | Mapping[str, Splits]


@dataclass(frozen=True)
class PythonData:
    dataset: Splits | None = None
    """With `clients`, the test data."""
    clients: Clients | None = None
    classes: Sequence[str] | None = None
    """The names of labels that are numbers."""


_ROLES = {1: (Role.TRAIN,), 2: (Role.TRAIN, Role.TEST), 3: tuple(Role)}
_LAYOUT = "data from Python"


@dataclass(frozen=True)
class _Items:
    title: str
    dataset: Any

    def name(self, index: int) -> str:
        return f"{self.title}[{index}]"

    def pair(self, index: int) -> Sequence[Any]:
        item = self.dataset[index]
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise InputError(f"{self.name(index)} is a {type(item).__name__}. Return (image, label) pairs.")
        return item

    def read(self, index: int) -> np.ndarray:
        image = self.pair(index)[0]
        if isinstance(image, Image.Image):
            return pixels_of(image)
        return channels_last(as_array(image)[None], self.name(index))[0]

    def fingerprint(self) -> None:
        """Code can return anything next time."""


def read_python_data(data: PythonData, listener: Listener) -> Source:
    if isinstance(data.classes, str | Mapping | set):
        raise InputError("classes= takes a list of names, in the order of the labels.")
    parts_of = partial(_parts, classes=data.classes, listener=listener)
    if data.clients is None:
        return Source(_kind(data.dataset), parts_of(data.dataset, ""), layout=_LAYOUT)
    clients = _by_name(data.clients)
    tests = [] if data.dataset is None else held_out(parts_of(data.dataset, "test data's "))
    parts = [
        replace(part, clients=np.full(len(part.labels), name, object))
        for name, own in clients.items()
        for part in parts_of(own, f"{name}.")
        if all(part.role != test.role for test in tests)
    ]
    return Source(_kind(next(iter(clients.values()))), parts + tests, layout=_LAYOUT, clients=tuple(clients))


def _by_name(clients: Any) -> dict[str, Any]:
    if isinstance(clients, list | tuple) and not _is_arrays(clients):
        clients = {f"clients[{number}]": own for number, own in enumerate(clients)}
    if not isinstance(clients, Mapping) or not clients:
        raise InputError('clients= takes the data of each site: {"north": a, "south": b}, or a list.')
    if any(isinstance(own, str | PathLike) for own in clients.values()):
        raise InputError("clients= takes Datasets or (images, labels). Give paths as client_dirs=[...].")
    return {str(name): own for name, own in clients.items()}


def _parts(splits: Any, owner: str, classes: Sequence[str] | None, listener: Listener) -> list[Part]:
    given = list(splits) if isinstance(splits, tuple | list) and not _is_arrays(splits) else [splits]
    usable = all(_is_arrays(one) or _has_items(one) for one in given)
    if isinstance(splits, list) and len(given) > 1 and usable:
        raise InputError(
            f"A list of {len(given)} Datasets could be clients or splits. Give sites as clients=[a, b, c], "
            "or splits as a tuple: dataset=(train, test) or dataset=(train, validation, test)."
        )
    if len(given) not in _ROLES or not usable:
        raise InputError(
            "Give one torch Dataset or (images, labels), or a tuple of those: (train, test) or (train, "
            "validation, test). A Dataset needs __getitem__ and __len__, and at least one item."
        )
    return [
        _part(role, one, owner + role.name.lower(), classes, listener)
        for role, one in zip(_ROLES[len(given)], given, strict=True)
    ]


def _is_arrays(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2 and isinstance(value[0], Array)


def _has_items(dataset: Any) -> bool:
    indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    return indexed and not isinstance(dataset, IterableDataset | Array | dict | str) and len(dataset) > 0


def _whole(dataset: Any) -> Any:
    return _whole(dataset.dataset) if isinstance(dataset, Subset) else dataset


def _kind(splits: Any) -> str:
    if isinstance(splits, tuple | list) and splits:
        return "arrays" if _is_arrays(splits) else _kind(splits[0])
    return type(_whole(splits)).__name__


def _part(role: Role, dataset: Any, title: str, classes: Sequence[str] | None, listener: Listener) -> Part:
    if _is_arrays(dataset):
        return array_part(role, dataset[0], dataset[1], classes, title)
    items, labels = _Items(title, dataset), []
    for index in range(len(dataset)):
        labels.append(as_array(items.pair(index)[1]).tolist())
        if len(labels) % 1000 == 0 or len(labels) == len(dataset):
            listener(Progress(f"Reading {title} labels", len(labels), len(dataset), "image"))
    if classes is None and isinstance(own := getattr(_whole(dataset), "classes", None), list | tuple):
        classes = own
    return labelled_part(role, items, labels, classes, title)
