"""A synthetic set that was read from disk, and how it is brought to the scale and classes of real data."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fedglad.config.files import read_config
from fedglad.config.migration import as_recorded
from fedglad.core.errors import InputError
from fedglad.core.records import Tensors
from fedglad.data.dataset import Dataset
from fedglad.data.source import some
from fedglad.events import Listener, Notice, ignore
from fedglad.federation.state import Origin
from fedglad.runs.folder import RunFolder
from fedglad.training.examples import ImageSet, Normalisation

MNIST_SIDE, MNIST_BORDER = 28, 2


@dataclass(frozen=True)
class StoredSet:
    path: Path
    images: ImageSet
    """As stored: see `normalised`."""
    normalised: bool
    manifest: dict[str, Any] = field(default_factory=dict)
    """Empty for bare tensors."""
    origins: list[Origin] = field(default_factory=list)
    """Who made the images, in order. Only a run knows."""
    teacher: Tensors = field(default_factory=dict)
    """The weights that gave the soft labels. Only a run has them."""
    folders: tuple[str, ...] = ()
    """Of pictures with no manifest, the name of each label's folder."""
    whitened: bool = False
    """Whether it is known to stand for data that was whitened with ZCA."""

    def __post_init__(self) -> None:
        if fault := self._fault():
            raise InputError(f"{self.path} is not a usable set: {fault}. Restore it, or save it again.")

    @property
    def settings(self) -> dict[str, Any]:
        """Those of the run that made it, without its paths."""
        return as_recorded(self.manifest["provenance"]["settings"]) if self.manifest else {}

    @property
    def recorded(self) -> dict[str, Any]:
        """The same, with the paths if it was read from the run's own folder."""
        return read_config(RunFolder(self.path).config) if self.origins else self.settings

    @property
    def classes(self) -> tuple[str, ...]:
        """Empty for bare tensors."""
        return tuple(self.manifest.get("classes", self.folders))

    @property
    def may_be_whitened(self) -> bool:
        return self.normalised and not self.manifest

    def scaled(self, normalised: bool) -> Tensor:
        """The images as networks see them, or with 0 for black and 1 for white."""
        if normalised == self.normalised:
            return self.images.images
        if not self.manifest:
            raise InputError(
                f"{self.path} has no manifest, so its mean and deviation are unknown. "
                f"Its images seem to be {'normalised' if self.normalised else 'pixels'}: ask for that scale."
            )
        normalisation = Normalisation(*self._statistics)
        if normalised:
            return normalisation.apply(self.images.images)
        pixels = normalisation.undo(self.images.images)
        return pixels.clamp(0, 1) if self.manifest["clamped"] else pixels

    def for_dataset(self, dataset: Dataset, device: torch.device, listener: Listener = ignore) -> ImageSet:
        """The set, normalised as `dataset` is and with its labels. Classes that have names match by them."""
        images = self._normalised_like(dataset, listener)
        tensors = self._relabelled(dataset, listener).tensors() | {"images": images}
        return ImageSet.of(tensors, self.images.tiles, device)

    @property
    def _statistics(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        return tuple(self.manifest["normalisation"]["mean"]), tuple(self.manifest["normalisation"]["std"])

    def _normalised_like(self, dataset: Dataset, listener: Listener) -> Tensor:
        images, wanted = self.images.images, dataset.test.images.shape[1:]
        if self.folders and images.shape[1] == 1:  # pictures that happen to be grey
            images = images.expand(-1, wanted[0], -1, -1)
        padded = images.shape[2] == MNIST_SIDE and wanted[1] == MNIST_SIDE + 2 * MNIST_BORDER
        if images.shape[1] != wanted[0] or not (padded or images.shape[2] == wanted[1]):
            raise InputError(
                f"The images in {self.path} are {_size(images.shape[1:])}, and those of {dataset.name} are "
                f"{_size(wanted)}. Name the data that they stand for: --dataset, or --data-path and --res."
            )
        normalisation = Normalisation(dataset.mean, dataset.std)
        if not self.manifest:
            scale = f"normalised as {dataset.name} is" if self.normalised else "pixels, from black to white"
            scale = "whitened with ZCA" if self.whitened else scale
            listener(Notice(f"{self.path} has no manifest. Its images are taken to be {scale}."))
        if not self.normalised or (self.manifest and self._statistics != (dataset.mean, dataset.std)):
            images = normalisation.apply(self.scaled(False) if self.normalised else images)
        if padded:
            return normalisation.apply(F.pad(normalisation.undo(images), [MNIST_BORDER] * 4))
        return images

    def _folder_labels(self, dataset: Dataset, listener: Listener) -> list[int]:
        """Folders match classes by name or else, as in new000 and class_7, by their number."""
        known = {name.casefold(): place for place, name in enumerate(dataset.classes)}
        known |= {name: place for place, name in enumerate(dataset.classes)}
        places = [known.get(name, known.get(name.casefold(), -1)) for name in self.folders]
        if min(places) >= 0:
            return places
        numbers = [int(x[0]) for name in self.folders if len(x := re.findall(r"\d+", name)) == 1]
        if max(places) >= 0 or len(set(numbers)) < len(self.folders) or max(numbers) >= len(dataset.classes):
            raise InputError(
                f"The folders of {self.path} are {some(self.folders)}, and the classes of {dataset.name} are "
                f"{some(dataset.classes)}. Name the folders after the classes, or number them from 0."
            )
        pairs = [f"{name} is {dataset.classes[n]}" for name, n in zip(self.folders, numbers, strict=True)]
        listener(Notice(f"The folders of {self.path} match the classes by their numbers: {some(pairs)}."))
        return numbers

    def _relabelled(self, dataset: Dataset, listener: Listener) -> ImageSet:
        labels, soft, count = self.images.labels, self.images.soft_labels, len(dataset.classes)
        if self.folders:
            return replace(self.images, labels=torch.tensor(self._folder_labels(dataset, listener))[labels])
        if not self.manifest:
            if int(labels.max()) >= count or (soft is not None and soft.shape[2] != count):
                raise InputError(
                    f"The labels of {self.path} do not fit the {count} classes of {dataset.name}. "
                    "Name the data that they stand for, with --dataset or --data-path."
                )
            return self.images
        names, known = self.manifest["classes"], {name: place for place, name in enumerate(dataset.classes)}
        used = labels.unique().tolist() if soft is None else range(len(names))
        if unknown := [repr(names[label]) for label in used if names[label] not in known]:
            raise InputError(
                f"{self.path} has classes that {dataset.name} lacks: {some(unknown)}. It was made from "
                f"{self.manifest['provenance']['data']}: name that data with --dataset or --data-path."
            )
        places = torch.tensor([known.get(name, 0) for name in names])
        if soft is not None:
            soft = soft.new_zeros(*soft.shape[:2], count).index_add_(2, places, soft)
        return replace(self.images, labels=places[labels], soft_labels=soft)

    def _fault(self) -> str | None:
        images, labels, soft = self.images.images, self.images.labels, self.images.soft_labels
        if images.ndim != 4 or not images.numel() or images.shape[2] != images.shape[3]:
            return f"its images have shape {tuple(images.shape)}, and should be N×C×H×W and square"
        if labels.shape != images.shape[:1]:
            return f"it has {len(images):,} images, and labels of shape {tuple(labels.shape)}"
        if not images.isfinite().all():
            return "its images hold NaN or infinite values"
        if labels.min() < 0 or (self.manifest and labels.max() >= len(self.manifest["classes"])):
            return (
                f"its labels run from {int(labels.min())} to {int(labels.max())}, which are not all classes"
            )
        if self.manifest and {len(values) for values in self._statistics} != {images.shape[1]}:
            return "its normalisation is for another number of channels"
        if soft is not None:
            classes = len(self.manifest["classes"]) if self.manifest else soft.shape[-1]
            if soft.shape != (len(images), self.images.tiles, classes) or not soft.isfinite().all():
                return "its soft labels do not fit its images"
        return None


def _size(shape: torch.Size) -> str:
    return f"{shape[1]} px and {'grey' if shape[0] == 1 else f'of {shape[0]} channels'}"
