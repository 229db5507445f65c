"""The way from settings to a dataset: find the parts, match classes, say so, decode, make splits."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from string import digits

import numpy as np
import torch

from fedglad.config.data import DataSettings
from fedglad.config.datasets import DATASETS
from fedglad.core.errors import InputError
from fedglad.data.attributes import Needs, as_classes, check_needs, is_multi_label, join_attributes
from fedglad.data.classes import check_coverage, labelled_only, match_classes
from fedglad.data.conversion import describe_conversions
from fedglad.data.dataset import Dataset, Split
from fedglad.data.decoding import Decoded, Decoder
from fedglad.data.duplicates import duplicate_ids
from fedglad.data.layout.decision import read_own
from fedglad.data.layout.groups import number_clients, number_groups, with_groups_file
from fedglad.data.named.sample import sample
from fedglad.data.readers.python import PythonData, read_python_data
from fedglad.data.sites import divide
from fedglad.data.source import Role, Source, held_out
from fedglad.data.splitting import complete_splits, report_overlap, report_set_aside, with_copies
from fedglad.data.stored_images import StoredImages
from fedglad.data.summary import describe
from fedglad.events import Listener, Notice, ignore


def load_dataset(
    settings: DataSettings,
    listener: Listener = ignore,
    datasets: PythonData | None = None,
    needs: Needs = "classes",
    private: bool = False,
) -> Dataset:
    """Read what `settings` name, or `datasets`. The notices about `private` data count nothing."""
    source = labelled_only(_find_source(settings, listener, datasets), listener)
    if not (source.roles == Role.TRAIN).any():
        raise InputError(f"{source.name} has no training images. Give the path that holds all its splits.")
    classes, labels = _labels(source, settings, needs, listener)
    if len(classes) < 2 and needs != "images":
        raise InputError(
            f"The data has only one class, {classes[0]!r}, and needs at least two. "
            "For class folders, give the folder that holds them all."
        )
    source = with_groups_file(source, settings)
    groups, (clients, owners) = number_groups(source, settings, listener), number_clients(source, settings)
    listener(Notice(describe(source, classes, labels, clients, private)))

    decoded = Decoder(source, settings, listener).decode(private)
    # Multi-label data has the same splits whichever attribute is chosen.
    strata = np.zeros(len(labels), np.int64) if is_multi_label(source) else labels
    divides = settings.holdout is not None or not (source.roles == Role.TEST).any()
    if divides or source.side is None:  # a published dataset's own splits are as they are
        copies = _copies(decoded)
        if settings.duplicates == "together":
            groups = with_copies(groups, copies, strata, source.roles)
        roles = complete_splits(source.roles, strata, groups, settings.holdout, sparing=needs == "images")
        decoded = decoded.rearranged(roles)
        report_set_aside(source.roles, roles, listener, private)
        report_overlap(roles[decoded.readable], copies[decoded.readable], listener, private)

    decoded, sites = divide(decoded, labels, clients, owners, settings.held_out, listener)
    own = (decoded.roles != source.roles) | ((owners >= 0) & (decoded.roles != Role.TRAIN))
    dataset = _assemble(source, classes, labels, decoded, own, settings, listener)
    check_coverage(
        classes, dataset.train.labels.numpy(), dataset.test.labels.numpy(), ignore if private else listener
    )
    return replace(dataset, sites=sites)


def load_training_data(
    settings: DataSettings,
    listener: Listener = ignore,
    classes: Sequence[str] = (),
    private: bool = False,
    data: PythonData | None = None,
) -> Dataset:
    """A silo's own data: its training split, or all of it if it has no splits. `test` is empty.

    With `classes`, labels are places in that list, of which the data may hold any part.
    """
    source = _find_source(settings, listener, data, classes)
    return _load_one_side(source.only(Role.TRAIN), Role.TRAIN, classes, settings, listener, private)


def load_own_test_data(settings: DataSettings, classes: Sequence[str] = ()) -> Dataset | None:
    """A silo's test split, if it has one. `train` is empty."""
    source = labelled_only(_find_source(settings, ignore, None, classes), ignore).only(Role.TEST)
    return _load_one_side(source, Role.TEST, classes, settings) if source.parts else None


def load_test_data(
    settings: DataSettings,
    listener: Listener = ignore,
    classes: Sequence[str] = (),
    datasets: PythonData | None = None,
) -> Dataset:
    """The mirror of `load_training_data`, for a site that only tests. It keeps any validation split."""
    if settings.data_path is not None:
        settings = settings.but(client_dirs=())
    source = _find_source(settings, listener, datasets, classes)
    source = replace(source, parts=held_out(source.parts))
    return _load_one_side(source, Role.TEST, classes, settings, listener)


def _load_one_side(
    source: Source,
    needed: Role,
    declared: Sequence[str],
    settings: DataSettings,
    listener: Listener = ignore,
    private: bool = False,
) -> Dataset:
    source = labelled_only(source, listener)
    if (source.roles == needed).any():
        classes, labels = _labels(source, settings, "classes", listener, declared)
        listener(Notice(describe(source, classes, labels, (), private)))
        decoded, set_aside = Decoder(source, settings, listener).decode(private), np.zeros(len(labels), bool)
        if len(decoded.splits[needed]):
            return _assemble(source, classes, labels, decoded, set_aside, settings, listener)
    kind = "training" if needed == Role.TRAIN else "test"
    raise InputError(f"{source.name} has no readable {kind} images. Give the path that holds them.")


def _find_source(
    settings: DataSettings, listener: Listener, datasets: PythonData | None, classes: Collection[str] = ()
) -> Source:
    own_files = settings.data_path is not None or bool(settings.client_dirs)
    if datasets is not None:
        if own_files or settings.dataset is not None:
            keyword = "clients" if datasets.clients is not None else "dataset"
            raise InputError(f"Give data as {keyword}=, or a dataset's name or path, but not both.")
        return read_python_data(datasets, listener)
    if settings.dataset is not None:
        return DATASETS.load(settings.dataset)(settings, listener)
    return read_own(settings, listener, classes) if own_files else sample()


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


def _copies(decoded: Decoded) -> np.ndarray:
    """For each image, the place of one that stands for all its copies."""
    places = np.concatenate([decoded.places(role) for role in Role])
    copies = np.arange(len(decoded.roles))
    copies[places] = places[duplicate_ids(*map(torch.from_numpy, decoded.splits)).numpy()]
    return copies


def _assemble(
    source: Source,
    classes: tuple[str, ...],
    labels: np.ndarray,
    decoded: Decoded,
    set_aside: np.ndarray,
    settings: DataSettings,
    listener: Listener,
) -> Dataset:
    conversion, preprocessing = decoded.conversions[0], describe_conversions(decoded.conversions)
    if source.side is None and (conversion.sizing or any(one.rescales for one in decoded.conversions)):
        listener(Notice(f"{preprocessing} --res, --fit and --window change this."))
    places = [decoded.places(role) for role in Role]
    train, validation, test = (
        Split(
            torch.from_numpy(decoded.splits[role]),
            torch.from_numpy(labels[rows]),
            bool(set_aside[rows].any()),
        )
        for role, rows in zip(Role, places, strict=True)
    )
    return Dataset(
        name=source.name,
        classes=classes,
        train=train,
        validation=validation if len(validation) else None,
        test=test,
        mean=_per_channel(source.mean, conversion.channels),
        std=_per_channel(source.std, conversion.channels),
        flip=source.flip if settings.flip is None else settings.flip,
        preprocessing=preprocessing,
        originals=StoredImages(source.parts, places[Role.TRAIN]),
        official_family=source.official_generator and source.official_generator.rstrip(digits),
        official_generator=source.official_generator if conversion.side == source.side else None,
        generator_classes=source.generator_classes,
        left_out=int((~decoded.readable).sum()),
    )


def _per_channel(values: tuple[float, ...], channels: int) -> tuple[float, ...]:
    return values if len(values) == channels else (sum(values) / len(values),) * channels
