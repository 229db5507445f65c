"""What a generator was trained on, as its file records it."""

from collections.abc import Sequence
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import ConfigDict, Field, model_validator

from stylegan_xl.description import Record, require

MAX_FINGERPRINTS = 2**19
MAX_DATASETS = 32
MAX_CLASS_NAMES = 4096
MAX_NAME_LENGTH = 100

_FINGERPRINT = np.dtype("<u8")

Name = Annotated[str, Field(max_length=MAX_NAME_LENGTH)]


class TrainingData(Record):
    name: Name
    images: int = Field(ge=0)


class Provenance(Record):
    """Everything that the weights have seen since they were random. The default is nothing at all."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    format: Literal[1] = 1
    unknown: bool = False
    """Whether they were also trained on something that nobody recorded."""
    official: Name | None = None
    """The official generator that they began as."""
    datasets: tuple[TrainingData, ...] = Field((), max_length=MAX_DATASETS)
    """The latest ones, for people to read."""
    classes: tuple[Name, ...] = Field((), max_length=MAX_CLASS_NAMES)
    """The name of each class id in the last training, if it was conditional."""
    fingerprints: bytes = Field(b"", max_length=MAX_FINGERPRINTS * _FINGERPRINT.itemsize, repr=False)
    """A hash of each image of all datasets. They are sorted, so they tell neither order nor class."""
    sampled: bool = False
    """Whether there were too many, and only the lowest were kept."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(len(self.fingerprints) % _FINGERPRINT.itemsize == 0, "the fingerprints are cut short")
        return self

    def after(self, name: str, fingerprints: np.ndarray, classes: Sequence[str] = ()) -> "Provenance":
        """The record once the weights are also trained on images with these 64-bit hashes."""
        latest = TrainingData(name=_readable(name), images=len(fingerprints))
        known = np.union1d(self._hashes, fingerprints).astype(_FINGERPRINT)
        return Provenance(
            unknown=self.unknown,
            official=self.official,
            datasets=(*self.datasets, latest)[-MAX_DATASETS:],
            classes=tuple(map(_readable, classes)) if len(classes) <= MAX_CLASS_NAMES else (),
            fingerprints=known[:MAX_FINGERPRINTS].tobytes(),
            sampled=self.sampled or len(known) > MAX_FINGERPRINTS,
        )

    def count_seen(self, fingerprints: np.ndarray) -> int:
        """How many of these images are in the record."""
        return int(np.isin(fingerprints, self._hashes).sum())

    def describe(self) -> list[str]:
        """A phrase for each thing that was trained on."""
        phrases = [f"the data of the official {_readable(self.official)}"] if self.official else []
        phrases += [f"{data.images:,} images of {_readable(data.name)}" for data in self.datasets]
        return ["unrecorded data"] * self.unknown + phrases

    @property
    def _hashes(self) -> np.ndarray:
        return np.frombuffer(self.fingerprints, _FINGERPRINT)


def _readable(name: str) -> str:
    return "".join(letter if letter.isprintable() else "?" for letter in name[:MAX_NAME_LENGTH])
