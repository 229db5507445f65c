"""torch Datasets given from Python."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset, IterableDataset, Subset

from fedglad.core.errors import InputError
from fedglad.data.readers.image_files import pixels_of
from fedglad.data.readers.values import as_array, channels_last, labelled_part
from fedglad.data.source import Part, Role, Source, held_out
from fedglad.events import Listener, Progress

Splits = Dataset | tuple[Dataset, ...]
"""Training data alone, (train, test) or (train, validation, test)."""


@dataclass(frozen=True)
class TorchClients:
    clients: Sequence[Splits]
    test: Splits | None


TorchDatasets = Splits | TorchClients

_ROLES = {1: (Role.TRAIN,), 2: (Role.TRAIN, Role.TEST), 3: tuple(Role)}
_LAYOUT = "torch Datasets"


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


def read_torch_datasets(datasets: TorchDatasets, listener: Listener) -> Source:
    if not isinstance(datasets, TorchClients):
        return Source(_kind(datasets), _parts(datasets, "", listener), layout=_LAYOUT)
    if not isinstance(datasets.clients, list | tuple) or not datasets.clients:
        raise InputError("clients= takes a list with a torch Dataset for each site.")
    if any(isinstance(client, str | PathLike) for client in datasets.clients):
        raise InputError("clients= takes torch Datasets. Give paths as client_dirs=[...].")
    tests = held_out(_parts(datasets.test, "test data's ", listener)) if datasets.test is not None else []
    clients = tuple(f"clients[{number}]" for number in range(len(datasets.clients)))
    parts = [
        replace(part, clients=np.full(len(part.labels), client, object))
        for client, own in zip(clients, datasets.clients, strict=True)
        for part in _parts(own, f"{client}.", listener)
        if all(part.role != test.role for test in tests)
    ]
    return Source(_kind(datasets.clients[0]), parts + tests, layout=_LAYOUT, clients=clients)


def _parts(splits: Any, owner: str, listener: Listener) -> list[Part]:
    given = list(splits) if isinstance(splits, tuple | list) else [splits]
    if isinstance(splits, list) and len(given) > 1 and all(map(_has_items, given)):
        raise InputError(
            f"A list of {len(given)} Datasets could be clients or splits. Give sites as clients=[a, b, c], "
            "or splits as a tuple: dataset=(train, test) or dataset=(train, validation, test)."
        )
    if len(given) not in _ROLES or not all(map(_has_items, given)):
        raise InputError(
            "Give one torch Dataset, (train, test) or (train, validation, test), and sites as clients=[...]. "
            "Each needs __getitem__ and __len__, and at least one item."
        )
    roles = _ROLES[len(given)]
    return [_part(x, one, owner + x.name.lower(), listener) for x, one in zip(roles, given, strict=True)]


def _has_items(dataset: Any) -> bool:
    indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    return (
        indexed and not isinstance(dataset, IterableDataset | torch.Tensor | dict | str) and len(dataset) > 0
    )


def _whole(dataset: Any) -> Any:
    return _whole(dataset.dataset) if isinstance(dataset, Subset) else dataset


def _kind(splits: Any) -> str:
    return type(_whole(splits[0] if isinstance(splits, tuple | list) and splits else splits)).__name__


def _part(role: Role, dataset: Any, title: str, listener: Listener) -> Part:
    items, labels = _Items(title, dataset), []
    for index in range(len(dataset)):
        labels.append(as_array(items.pair(index)[1]).tolist())
        if len(labels) % 1000 == 0 or len(labels) == len(dataset):
            listener(Progress(f"Reading {title} labels", len(labels), len(dataset), "image"))
    names = getattr(_whole(dataset), "classes", None)
    return labelled_part(role, items, labels, names if isinstance(names, list | tuple) else None, title)
