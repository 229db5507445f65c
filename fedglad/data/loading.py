"""The way from settings to a dataset: find the parts, match classes, make splits, decode."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from string import digits

import numpy as np
import torch

from fedglad.config.data import DataSettings
from fedglad.data.attributes import Needs, as_classes, check_needs, is_multi_label, join_attributes
from fedglad.data.classes import check_coverage, match_classes
from fedglad.data.dataset import Dataset, Split
from fedglad.data.decoding import Decoded, Decoder
from fedglad.data.groups import read_groups
from fedglad.data.named.sample import sample
from fedglad.data.originals import Originals
from fedglad.data.partitioners import group_by
from fedglad.data.readers.own import held_out, read_own
from fedglad.data.readers.python import TorchDatasets, read_torch_datasets
from fedglad.data.registry import DATASETS
from fedglad.data.source import Part, Role, Source
from fedglad.data.splitting import complete_splits
from fedglad.errors import InputError
from fedglad.events import Listener, Notice, ignore


def load_dataset(
    settings: DataSettings,
    listener: Listener = ignore,
    datasets: TorchDatasets | None = None,
    needs: Needs = "classes",
) -> Dataset:
    """Read what `settings` name, or `datasets`: train, (train, test) or (train, validation, test)."""
    source = _find_source(settings, listener, datasets)
    roles = _for_each_image(source.parts, [part.role for part in source.parts])
    if not (roles == Role.TRAIN).any():
        raise InputError(f"{source.name} has no training images. Give the path that holds all its splits.")
    classes, labels = _labels(source, settings, needs, listener)
    if len(classes) < 2 and needs != "images":
        raise InputError(
            f"The data has only one class, {classes[0]!r}, and needs at least two. "
            "For class folders, give the folder that holds them all."
        )
    groups = read_groups(settings.groups, source.parts) if settings.groups else np.arange(len(labels))
    # Multi-label data has the same splits whichever attribute is chosen.
    strata = np.zeros(len(labels), np.int64) if is_multi_label(source) else labels
    roles = complete_splits(roles, strata, groups, settings.holdout, listener, sparing=needs == "images")
    dataset = _decode(source, classes, labels, roles, settings, listener)
    check_coverage(classes, dataset.train.labels.numpy(), dataset.test.labels.numpy(), listener)
    return dataset


def load_training_data(
    settings: DataSettings, listener: Listener = ignore, classes: Sequence[str] = ()
) -> Dataset:
    """A silo's own data: its training split, or all of it if it has no splits. `test` is empty.

    With `classes`, labels are places in that list, of which the data may hold any part.
    """
    source = _find_source(settings, listener, None, classes)
    parts = [part for part in source.parts if part.role == Role.TRAIN]
    return _load_one_side(replace(source, parts=parts), Role.TRAIN, classes, settings, listener)


def load_test_data(
    settings: DataSettings, listener: Listener = ignore, classes: Sequence[str] = ()
) -> Dataset:
    """The mirror of `load_training_data`, for a site that only tests. It keeps any validation split."""
    settings = settings.model_copy(update={"client_dirs": ()})
    source = _find_source(settings, listener, None, classes)
    return _load_one_side(
        replace(source, parts=held_out(source.parts)), Role.TEST, classes, settings, listener
    )


def _load_one_side(
    source: Source, needed: Role, classes: Sequence[str], settings: DataSettings, listener: Listener
) -> Dataset:
    roles = _for_each_image(source.parts, [part.role for part in source.parts])
    if (roles == needed).any():
        dataset = _decode(
            source, *_labels(source, settings, "classes", listener, classes), roles, settings, listener
        )
        if len(dataset.train if needed == Role.TRAIN else dataset.test):
            return dataset
    kind = "training" if needed == Role.TRAIN else "test"
    raise InputError(f"{source.name} has no readable {kind} images. Give the path that holds them.")


def _labels(
    source: Source, settings: DataSettings, needs: Needs, listener: Listener, declared: Sequence[str] = ()
) -> tuple[tuple[str, ...], np.ndarray]:
    """The classes or attributes, and each image's labels, through all parts."""
    check_needs(source, needs, settings.attribute)
    if not is_multi_label(source):
        return match_classes(source.parts, listener, declared)
    names, rows = join_attributes(source)
    if settings.attribute is None:
        return names, rows
    classes, labels = as_classes(names, rows, settings.attribute)
    return match_classes([replace(source.parts[0], classes=classes, labels=labels)], listener, declared)


def _decode(
    source: Source,
    classes: tuple[str, ...],
    labels: np.ndarray,
    roles: np.ndarray,
    settings: DataSettings,
    listener: Listener,
) -> Dataset:
    decoded = Decoder(source.parts, roles, settings.res or source.side, settings, listener).decode()
    if source.side is None and (decoded.form.sizing or decoded.form.rescales):
        listener(Notice(f"{decoded.form.describe()} --res, --fit and --window change this."))
    places = [np.flatnonzero(decoded.readable & (roles == role)) for role in Role]
    moved = roles != _for_each_image(source.parts, [part.role for part in source.parts])
    train, validation, test = (
        Split(torch.from_numpy(decoded.splits[role]), torch.from_numpy(labels[rows]), bool(moved[rows].any()))
        for role, rows in zip(Role, places, strict=True)
    )
    return Dataset(
        name=source.name,
        classes=classes,
        train=train,
        validation=validation if len(validation) else None,
        test=test,
        mean=_per_channel(source.mean, decoded),
        std=_per_channel(source.std, decoded),
        flip=source.flip if settings.flip is None else settings.flip,
        preprocessing=decoded.form.describe(),
        originals=_originals(source.parts, places[Role.TRAIN]),
        official_family=source.official_generator and source.official_generator.rstrip(digits),
        official_generator=source.official_generator if decoded.form.side == source.side else None,
        generator_classes=source.generator_classes,
        client_indices=_client_indices(source, settings, places[Role.TRAIN]),
        left_out=int((~decoded.readable).sum()),
    )


def _find_source(
    settings: DataSettings, listener: Listener, datasets: TorchDatasets | None, classes: Collection[str] = ()
) -> Source:
    own_files = settings.data_path is not None or bool(settings.client_dirs)
    if datasets is not None:
        if own_files or settings.dataset is not None:
            raise InputError("Give torch Datasets, or a dataset's name or path, but not both.")
        return read_torch_datasets(datasets, listener)
    if settings.dataset is not None:
        return DATASETS.load(settings.dataset)(settings, listener)
    return read_own(settings, listener, classes) if own_files else sample()


def _for_each_image(parts: Sequence[Part], values: Sequence[int]) -> np.ndarray:
    return np.repeat(np.array(values, dtype=np.int32), [len(part.labels) for part in parts])


def _originals(parts: Sequence[Part], places: np.ndarray) -> Originals:
    stores = []
    for part in parts:
        stores.append((part.images, places[places < len(part.labels)]))
        places = places[places >= len(part.labels)] - len(part.labels)
    return Originals(stores)


def _per_channel(values: tuple[float, ...], decoded: Decoded) -> tuple[float, ...]:
    channels = decoded.form.channels
    return values if len(values) == channels else (sum(values) / len(values),) * channels


def _client_indices(
    source: Source, settings: DataSettings, train: np.ndarray
) -> tuple[np.ndarray, ...] | None:
    if not settings.client_dirs:
        return None
    owners = _for_each_image(source.parts, [part.client or 0 for part in source.parts])
    clients = group_by(owners[train], len(settings.client_dirs))
    for folder, indices in zip(settings.client_dirs, clients, strict=True):
        if len(indices) == 0:
            raise InputError(f"{folder} is left with no training images. Add some, or leave that client out.")
    return tuple(clients)
