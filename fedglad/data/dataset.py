"""Labelled images, decoded and ready to use."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from fedglad.data.stored_images import StoredImages


@dataclass(frozen=True, eq=False)
class Split:
    images: Tensor
    """uint8, N×C×H×W. It may be mapped from a file larger than memory, so take a batch at a time."""
    labels: Tensor
    """int64 places in `Dataset.classes` or, in multi-label data, a row of 0 and 1 for each image."""
    set_aside: bool = False
    """Whether any of these were taken from the training data or are a client's own, not given apart."""

    def __len__(self) -> int:
        return len(self.labels)


@dataclass(frozen=True, eq=False)
class Site:
    """One holder of data that came divided."""

    name: str
    train: np.ndarray
    """Its places in the training split."""
    test: np.ndarray
    """Its places in the test split, if it has test images of its own."""
    held_out: Split | None = None
    """Of a site that takes no part in training, the training images that it keeps to itself."""


@dataclass(frozen=True, eq=False)
class Dataset:
    """Square images of one size, with one channel if they are grey and three if not."""

    name: str
    classes: tuple[str, ...]
    train: Split
    validation: Split | None
    test: Split
    mean: tuple[float, ...]
    """Per channel, for pixels from 0 to 1. Networks see (pixel − mean) / std."""
    std: tuple[float, ...]
    flip: bool
    """Whether a mirrored image keeps its class."""
    preprocessing: str
    """What was done to the stored images, in words."""
    originals: StoredImages
    """Those of `train`."""
    official_generator: str | None = None
    official_family: str | None = None
    """The name, less its digits, of the official generators that have seen these images at any size."""
    generator_classes: tuple[int, ...] | None = None
    """The official generator's class for each label, where the two differ."""
    sites: tuple[Site, ...] = ()
    left_out: int = 0
    """How many images could not be read, and are in no split."""

    @property
    def clients(self) -> list[Site]:
        """The sites that train."""
        return [site for site in self.sites if site.held_out is None]

    @property
    def client_indices(self) -> tuple[np.ndarray, ...] | None:
        """Each client's places in `train`, if the data came divided."""
        return tuple(site.train for site in self.clients) or None

    @property
    def multi_label(self) -> bool:
        """Whether `classes` are attributes, of which an image has any number."""
        return self.train.labels.ndim == 2

    def described(self) -> dict[str, Any]:
        """For a run's summary."""
        lists = {"classes": list(self.classes), "mean": list(self.mean), "std": list(self.std)}
        return {"name": self.name, **lists, "preprocessing": self.preprocessing}

    def in_colour(self) -> "Dataset":
        """Grey images as three equal channels, as they would be beside colour ones."""
        if self.test.images.shape[1] > 1:
            return self

        def widened(split: Split) -> Split:
            return replace(split, images=split.images.expand(-1, 3, -1, -1))

        splits = widened(self.train), self.validation and widened(self.validation), widened(self.test)
        return replace(
            self, train=splits[0], validation=splits[1], test=splits[2], mean=self.mean * 3, std=self.std * 3
        )

    @property
    def has_classes(self) -> bool:
        """Whether each image has one of several classes."""
        return len(self.classes) > 1 and not self.multi_label
