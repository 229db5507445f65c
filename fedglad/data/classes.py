"""Matching classes by name across splits and clients."""

import unicodedata
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedglad.core.errors import InputError
from fedglad.data.source import Part, Role, Source, in_order, some
from fedglad.events import Listener, Notice

MAX_CLASSES = 25_000


_NO_LABEL = {"-1", "", "?", "nan", "none", "unknown", "unlabeled", "unlabelled"}


def labelled_only(source: Source, listener: Listener) -> Source:
    """The data without its unlabelled images, unless it has no others to train on.

    Contests withhold their test labels, and put -1 or a folder called unknown in their place.
    """
    first = min((part.role for part in source.parts), default=Role.TRAIN)
    refusals = [part.unlabelled for part in source.parts if part.role == first]
    if all(refusals):
        bare = [Part.without_labels(x.role, x.images, len(x.labels), str(refusals[0])) for x in source.parts]
        pairs = zip(bare, source.parts, strict=True)
        return replace(source, parts=[replace(new, groups=old.groups) for new, old in pairs])
    trained = {
        x for part in source.parts if part.role == Role.TRAIN and not part.unlabelled for x in part.classes
    }
    parts = []
    for part in source.parts:
        stand_ins = [
            n for n, x in enumerate(part.classes) if x.lower() in _NO_LABEL and x not in trained - {""}
        ]
        absent = (
            np.isin(part.labels, stand_ins) if part.labels.ndim == 1 else np.zeros(len(part.labels), bool)
        )
        if not trained:  # test data alone, in which -1 may well be a class
            absent &= absent.all()
        if part.unlabelled or absent.any():
            names = part.names() if part.unlabelled else part.select(absent).names()
            split = f" of the {part.role.name.lower()} split" if part.role != Role.TRAIN else ""
            listener(Notice(f"Left out {len(names):,} images{split} that have no labels: {some(names, 3)}."))
        if not (part.unlabelled or absent.all()):
            parts.append(_without_classes(part.select(~absent), stand_ins) if absent.any() else part)
    return replace(source, parts=parts)


def _without_classes(part: Part, gone: Sequence[int]) -> Part:
    classes = tuple(name for place, name in enumerate(part.classes) if place not in gone)
    return replace(part, classes=classes, labels=part.labels - np.searchsorted(gone, part.labels))


def match_classes(
    parts: Sequence[Part], listener: Listener, declared: Sequence[str] = ()
) -> tuple[tuple[str, ...], np.ndarray]:
    """All classes, which are the `declared` ones if any are, and each image's label, through all parts."""
    spellings = common_spellings([declared, *(part.classes for part in parts)], listener)
    named = [[spellings[name] for name in part.classes] for part in parts]
    agreed = all(names == named[0] for names in named)  # then keep the order that the data declares
    classes = tuple(dict.fromkeys(named[0]) if agreed else in_order(set(spellings.values())))
    if declared:
        known = [spellings[name] for name in declared]
        if unknown := sorted(set(classes) - set(known)):
            raise InputError(
                f"The data has classes that were not expected: {some(list(map(repr, unknown)))}. "
                f"Classes match by name, so name them from: {some(list(map(repr, declared)))}."
            )
        classes = tuple(known)
    if len(classes) > MAX_CLASSES:
        raise InputError(
            f"The data has {len(classes):,} classes, and the limit is {MAX_CLASSES:,}. "
            "Check that the labels are classes, not identifiers."
        )
    places = {name: place for place, name in enumerate(classes)}
    labels = [
        np.array([places[name] for name in names], dtype=np.int64)[part.labels]
        for part, names in zip(parts, named, strict=True)
    ]
    return tuple(declared) or classes, np.concatenate(labels)


def check_coverage(classes: Sequence[str], train: np.ndarray, test: np.ndarray, listener: Listener) -> None:
    """Say which classes the training or the test labels lack, and refuse if they share none."""
    if len(train) == 0 or len(test) == 0:
        raise InputError(
            f"No images are left for {'testing' if len(train) else 'training'}. Each class needs at least "
            "two readable images, from different groups if there are any."
        )
    if train.ndim == 2:  # attributes, which every image has or lacks
        return
    trained, tested = (np.bincount(labels, minlength=len(classes)) > 0 for labels in (train, test))

    def names(chosen: np.ndarray) -> str:
        return some([repr(classes[label]) for label in np.flatnonzero(chosen).tolist()])

    if not (trained & tested).any():
        raise InputError(
            f"The training data has classes {names(trained)}, and the test data {names(tested)}. "
            "Classes match by name, so name them alike."
        )
    for present, split in ((trained, "training"), (tested, "test")):
        if not present.all():
            listener(Notice(f"There are no {split} images of {names(~present)}. Classes match by name."))


def composed(name: str) -> str:
    """A name as valid text, with accents in one form: macOS stores them apart from their letters."""
    return unicodedata.normalize("NFC", name.encode(errors="backslashreplace").decode())


def common_spellings(lists: Sequence[Sequence[str]], listener: Listener) -> dict[str, str]:
    """The class that each name means. Letter case counts only if one list uses it to tell classes apart."""
    tidy = {name: composed(name).strip() for names in lists for name in names}
    distinct = [{tidy[name] for name in names} for names in lists]
    if any(len({name.casefold() for name in names}) < len(names) for names in distinct):
        return tidy
    first: dict[str, str] = {}
    for name in dict.fromkeys(tidy.values()):
        if (known := first.setdefault(name.casefold(), name)) != name:
            listener(Notice(f"{name!r} and {known!r} are taken to be the same class."))
    return {stored: first[name.casefold()] for stored, name in tidy.items()}
