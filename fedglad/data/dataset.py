"""Labelled images, decoded and ready to use."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Split:
    images: Tensor
    """uint8, N×C×H×W. It may be mapped from a file larger than memory, so take a batch at a time."""
    labels: Tensor
    """int64 places in `Dataset.classes`."""

    def __len__(self) -> int:
        return len(self.labels)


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
    official_generator: str | None = None
    generator_classes: tuple[int, ...] | None = None
    """The official generator's class for each label, where the two differ."""
    client_indices: tuple[np.ndarray, ...] | None = None
    """Each client's places in `train`, if the data came divided."""
    left_out: int = 0
    """How many images could not be read, and are in no split."""
