"""torch Datasets given from Python."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset, IterableDataset, Subset

from fedglad.data.readers.image_files import pixels_of
from fedglad.data.readers.values import as_array, channels_last, labelled_part
from fedglad.data.source import Part, Role, Source
from fedglad.errors import InputError
from fedglad.events import Listener, Progress

TorchDatasets = Dataset | Sequence[Dataset]

_ROLES = {1: (Role.TRAIN,), 2: (Role.TRAIN, Role.TEST), 3: tuple(Role)}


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
    given = list(datasets) if isinstance(datasets, tuple | list) else [datasets]
    if len(given) not in _ROLES or not all(map(_has_items, given)):
        raise InputError(
            "Give one torch Dataset, (train, test) or (train, validation, test). "
            "Each needs __getitem__ and __len__, and at least one item."
        )
    parts = [_part(role, dataset, listener) for role, dataset in zip(_ROLES[len(given)], given, strict=True)]
    return Source(type(_whole(given[0])).__name__, parts)


def _has_items(dataset: Any) -> bool:
    indexed = hasattr(dataset, "__getitem__") and not isinstance(dataset, IterableDataset | torch.Tensor)
    return indexed and hasattr(dataset, "__len__") and len(dataset) > 0


def _whole(dataset: Any) -> Any:
    return _whole(dataset.dataset) if isinstance(dataset, Subset) else dataset


def _part(role: Role, dataset: Any, listener: Listener) -> Part:
    items = _Items(role.name.lower(), dataset)
    labels = []
    for index in range(len(dataset)):
        labels.append(as_array(items.pair(index)[1]).tolist())
        if len(labels) % 1000 == 0 or len(labels) == len(dataset):
            listener(Progress(f"Reading {items.title} labels", len(labels), len(dataset), "image"))
    names = getattr(_whole(dataset), "classes", None)
    return labelled_part(role, items, labels, names if isinstance(names, list | tuple) else None, items.title)
