"""Labelled images as a reader finds them: the labels are known, and the pixels not yet decoded."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Protocol, Self

import numpy as np


class Role(IntEnum):
    TRAIN = 0
    VALIDATION = 1
    TEST = 2


ROLE_NAMES = {
    **dict.fromkeys(("train", "training"), Role.TRAIN),
    **dict.fromkeys(("val", "valid", "validation"), Role.VALIDATION),
    **dict.fromkeys(("test", "testing"), Role.TEST),
}


class UnreadableImage(Exception):
    """One image cannot be used, for the reason given. The rest of the data still can."""


class Images(Protocol):
    def name(self, index: int) -> str:
        """What messages and the groups file call an image."""

    def read(self, index: int) -> np.ndarray:
        """H×W×C stored values, with 1 to 4 channels. Raises UnreadableImage."""

    def fingerprint(self) -> str | None:
        """Text that changes whenever the images do, or None if they must not be cached."""


@dataclass(frozen=True, eq=False)
class ArrayImages:
    title: str
    array: np.ndarray
    """N×H×W×C."""

    def name(self, index: int) -> str:
        return f"{self.title}[{index}]"

    def read(self, index: int) -> np.ndarray:
        return self.array[index]

    def fingerprint(self) -> str:
        digest = hashlib.sha256(f"{self.array.dtype}{self.array.shape}".encode())
        for image in self.array:
            digest.update(image.tobytes())
        return digest.hexdigest()


@dataclass(frozen=True, eq=False)
class Selection:
    images: Images
    indices: np.ndarray

    def name(self, index: int) -> str:
        return self.images.name(int(self.indices[index]))

    def read(self, index: int) -> np.ndarray:
        return self.images.read(int(self.indices[index]))

    def fingerprint(self) -> str | None:
        whole = self.images.fingerprint()
        return whole and f"{whole} {hashlib.sha256(self.indices.tobytes()).hexdigest()}"


@dataclass(frozen=True, eq=False)
class Part:
    """Images that are stored together, with the classes that occur among them."""

    role: Role
    images: Images
    classes: tuple[str, ...]
    labels: np.ndarray
    """Places in this part's own `classes` or, if those are attributes, a row of 0 and 1 for each image."""
    clients: np.ndarray | None = None
    """The name of each image's client, if the data says."""
    groups: np.ndarray | None = None
    """Likewise of its group, such as a patient."""
    unlabelled: str | None = None
    """If the images have no labels, what to tell a user who needs some."""

    @property
    def title(self) -> str:
        first = self.images.name(0)
        return first.removesuffix("[0]") if first.endswith("[0]") else f"the data around {first}"

    def names(self) -> list[str]:
        return [self.images.name(index) for index in range(len(self.labels))]

    def select(self, chosen: np.ndarray) -> Self:
        """The images that a mask picks."""
        clients, groups = (None if names is None else names[chosen] for names in (self.clients, self.groups))
        images = Selection(self.images, np.flatnonzero(chosen))
        return replace(self, images=images, labels=self.labels[chosen], clients=clients, groups=groups)

    @classmethod
    def without_labels(cls, role: Role, images: Images, count: int, refusal: str) -> Self:
        return cls(role, images, ("unlabelled",), np.zeros(count, np.int64), unlabelled=refusal)

    @classmethod
    def of_names(cls, role: Role, images: Images, names: Sequence[str]) -> Self:
        """From each image's class name."""
        places = {name: place for place, name in enumerate(in_order(set(names)))}
        return cls(role, images, tuple(places), np.array([places[name] for name in names], dtype=np.int64))


@dataclass(frozen=True, eq=False)
class Source:
    """A dataset's parts and conventions. The defaults are those of a user's own data."""

    name: str
    parts: Sequence[Part]
    side: int | None = None
    """The usual image size, which --res overrides."""
    mean: tuple[float, ...] = (0.5,)
    """One value for each channel, or one for all."""
    std: tuple[float, ...] = (0.5,)
    flip: bool = False
    official_generator: str | None = None
    """The generator that was trained on these classes, at `side`."""
    generator_classes: tuple[int, ...] | None = None
    layout: str = "its makers store it"
    """How it is stored, in words."""
    clients: tuple[str, ...] = ()
    """Their order, if the user listed them."""

    def names(self) -> list[str]:
        return [name for part in self.parts for name in part.names()]

    def only(self, role: Role) -> Self:
        return replace(self, parts=[part for part in self.parts if part.role == role])

    @property
    def roles(self) -> np.ndarray:
        """Of each image, through all parts in order."""
        roles = np.array([part.role for part in self.parts], np.int32)
        return np.repeat(roles, [len(part.labels) for part in self.parts])


def held_out(parts: Sequence[Part]) -> list[Part]:
    """The parts of data that serves only for testing: its test and validation splits, or else all of it."""
    kept = [part for part in parts if part.role != Role.TRAIN] or list(parts)
    if any(part.role == Role.TEST for part in kept):
        return kept
    return [replace(part, role=Role.TEST) for part in kept]


def in_order(classes: Iterable[str]) -> list[str]:
    """Class names sorted as text, or by value if all are whole numbers."""
    names = sorted(classes)
    return sorted(names, key=int) if all(name.removeprefix("-").isdecimal() for name in names) else names


def some(names: Sequence[str], shown: int = 10) -> str:
    """A list for a message."""
    rest = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + rest
