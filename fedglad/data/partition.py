"""The division of a dataset's training images among clients."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from fedglad.config.data import DEFAULT_BETA, DataSettings
from fedglad.core.errors import InputError
from fedglad.core.files import check_destination, write_json
from fedglad.data.dataset import Dataset
from fedglad.data.heat_map import save_heat_map
from fedglad.data.partitioners import bias_split, dirichlet_split
from fedglad.events import Listener, Notice, ignore

FORMAT = 1
KIND = "fedglad partition"


def partition(dataset: Dataset, settings: DataSettings, listener: Listener = ignore) -> list[np.ndarray]:
    """Each client's places in `dataset.train`. They are disjoint, complete and never empty."""
    if dataset.client_indices is not None:
        if settings.bias is not None or settings.beta not in (None, DEFAULT_BETA):
            listener(Notice("The data comes divided among clients, so --beta and --bias have no effect."))
        if settings.nworkers not in (len(dataset.client_indices), DataSettings().nworkers):
            listener(Notice("The data comes divided among clients, so --nworkers has no effect."))
        return list(dataset.client_indices)
    labels, classes, seed = dataset.train.labels.numpy(), len(dataset.classes), settings.partition_seed
    if settings.bias is not None:
        return bias_split(labels, classes, settings.nworkers, settings.bias, seed, listener)
    assert settings.beta is not None
    return dirichlet_split(labels, classes, settings.nworkers, settings.beta, seed, listener)


def class_counts(
    labels: ArrayLike, clients: Sequence[np.ndarray], classes: int | Sequence[str]
) -> np.ndarray:
    """A clients × classes table. `classes` is their number or their names."""
    width = classes if isinstance(classes, int) else len(classes)
    values = np.asarray(labels)
    return np.stack([np.bincount(values[indices], minlength=width) for indices in clients])


def check_destinations(path: Path) -> None:
    """Refuse to replace anything but an earlier partition and its picture."""
    if path.suffix.lower() == ".png":
        raise InputError(f"{path} is where the picture goes. Give the partition a name that ends in .json.")
    for destination in (path, path.with_suffix(".png")):
        check_destination(destination, KIND)


def save_partition(
    path: Path,
    dataset: Dataset,
    clients: Sequence[np.ndarray],
    settings: DataSettings,
    kind: str = "partition of a run",
) -> Path:
    """Write the indices as JSON, and a heat map beside them, whose path is returned."""
    picture = path.with_suffix(".png")
    counts = class_counts(dataset.train.labels, clients, dataset.classes)
    write_json(
        path,
        {
            "format": FORMAT,
            "kind": kind,
            "dataset": dataset.name,
            "classes": dataset.classes,
            "settings": settings.flat(include=set(DataSettings.fields()), exclude_none=True),
            "class_counts": counts.tolist(),
            "clients": [indices.tolist() for indices in clients],
        },
    )
    save_heat_map(picture, counts, dataset.classes, f"Training images of {dataset.name}", kind)
    return picture
