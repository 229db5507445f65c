"""Multi-label data, in which an image has any number of attributes, and what each command takes of labels."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from fedglad.core.errors import InputError, suggestion
from fedglad.data.classes import MAX_CLASSES, composed
from fedglad.data.source import Source, some

Needs = Literal["classes", "labels", "images"]
"""Of each image: one of several classes; that or a row of attributes; or nothing but its pixels."""

LISTED = 40


def is_multi_label(source: Source) -> bool:
    return any(part.labels.ndim == 2 for part in source.parts)


def check_needs(source: Source, needs: Needs, attribute: str | None) -> None:
    """Refuse data that lacks what is needed, before any image is decoded."""
    for part in source.parts:
        if part.unlabelled and needs != "images":
            raise InputError(part.unlabelled)
    if attribute is not None and not is_multi_label(source):
        raise InputError(f"--attribute is for multi-label data, and {source.name} is not. Leave it out.")
    if attribute is None and needs == "classes" and is_multi_label(source):
        names = next(part.classes for part in source.parts if part.labels.ndim == 2)
        raise InputError(
            f"{source.name} is multi-label, and this needs one class for each image. "
            f"Choose the class with --attribute NAME, from: {some(names, LISTED)}."
        )


def join_attributes(source: Source) -> tuple[tuple[str, ...], np.ndarray]:
    """The attributes, and each image's row of them, through all parts."""
    names = source.parts[0].classes
    for part in source.parts:
        if part.labels.ndim != 2 or part.classes != names:
            raise InputError(
                f"{source.parts[0].images.name(0)} and {part.images.name(0)} differ in their attributes. "
                "Give every image a row of the same ones, in the same order."
            )
    if len(names) > MAX_CLASSES:
        raise InputError(f"{source.name} has {len(names):,} attributes, and the limit is {MAX_CLASSES:,}.")
    return names, np.concatenate([part.labels for part in source.parts]).astype(np.int64)


def as_classes(names: Sequence[str], rows: np.ndarray, attribute: str) -> tuple[tuple[str, ...], np.ndarray]:
    """Two classes: the images without this attribute, and those with it."""
    alike = [place for place, name in enumerate(names) if _plain(name) == _plain(attribute)]
    if not alike:
        raise InputError(
            f"There is no attribute called {attribute!r}.{suggestion(attribute, names)} "
            f"Choose from: {some(names, LISTED)}."
        )
    column = names.index(attribute) if attribute in names else alike[0]
    return (f"not {names[column]}", names[column]), rows[:, column]


def _plain(name: str) -> str:
    return composed(name).strip().casefold().replace("-", "_").replace(" ", "_")
