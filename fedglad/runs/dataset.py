"""Synthetic sets as torch Datasets."""

from typing import Any

from torch import Tensor
from torch.utils.data import Dataset

from fedglad.core.files import PathLike, as_path
from fedglad.runs.reading import read_synthetic
from fedglad.runs.stored import StoredSet
from fedglad.training.tiles import unpack_tiles


class SyntheticDataset(Dataset[tuple[Tensor, Tensor]]):
    """(image, label) pairs, as `load_synthetic` makes them.

    Each tile of a stored image is an example of its own, enlarged to full size. A label is a class's place
    in `classes` or, if the set has soft labels, a probability for each class. `cross_entropy` takes both.
    """

    images: Tensor
    """As stored, with tiles still packed: float32, N×C×H×W."""
    labels: Tensor
    """Each stored image's class: int64, N."""
    classes: list[str]
    manifest: dict[str, Any]
    """Normalisation, recipe, provenance and privacy. Empty for bare tensors."""

    def __init__(self, stored: StoredSet, normalised: bool) -> None:
        # Copies, so that the files can be moved or replaced while the dataset lives.
        self.images, self.labels = stored.scaled(normalised).clone(), stored.images.labels.clone()
        self.manifest = stored.manifest
        self.classes = list(stored.classes or map(str, range(int(self.labels.max()) + 1)))
        self._tiles, soft_labels = stored.images.tiles, stored.images.soft_labels
        self._targets = stored.images.class_ids if soft_labels is None else soft_labels.flatten(0, 1).clone()

    def __len__(self) -> int:
        return len(self._targets)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        image, tile = divmod(range(len(self))[index], self._tiles)
        return unpack_tiles(self.images[image, None], self._tiles)[tile], self._targets[index]


def load_synthetic(
    path: PathLike,
    *,
    round: int | None = None,
    client: int | None = None,
    normalised: bool | None = None,
) -> SyntheticDataset:
    """The synthetic set of a run's folder, of an export in any format, or that another program wrote.

    Images have 0 for black and 1 for white, or with `normalised=True` are as the run's networks saw them.
    Bare tensors, which have no manifest to convert them by, come as they were saved. Of a run, `round`
    chooses a round other than the best, and `client` keeps one client's images.

    Raises InputError if there is no such set, or it is damaged.
    """
    stored = read_synthetic(as_path(path), round, client)
    if normalised is None:
        normalised = stored.normalised and not stored.manifest
    return SyntheticDataset(stored, normalised)
