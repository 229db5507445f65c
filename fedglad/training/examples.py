"""What the trainer learns from: real examples kept as bytes, or a set of normalised images."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, Self

import torch
from torch import Tensor

from fedglad.core.devices import send
from fedglad.data.dataset import Split
from fedglad.training.tiles import unpack_tiles


class Examples(Protocol):
    def __len__(self) -> int: ...

    @property
    def class_ids(self) -> Tensor:
        """Each example's class or, in multi-label data, its row of attributes. On the CPU."""

    def batch(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Normalised images and their targets, which are class ids, probabilities or attributes."""


def in_order(examples: Examples, batch_size: int) -> Iterator[tuple[Tensor, Tensor]]:
    return (examples.batch(rows) for rows in torch.arange(len(examples)).split(batch_size))


class Normalisation:
    """Between pixels, 0 black and 1 white, and what the networks see."""

    def __init__(
        self, mean: Sequence[float], std: Sequence[float], device: torch.device | str = "cpu"
    ) -> None:
        self.mean = torch.tensor(mean, device=device).view(-1, 1, 1)
        self.std = torch.tensor(std, device=device).view(-1, 1, 1)

    def apply(self, pixels: Tensor) -> Tensor:
        return (pixels - self.mean) / self.std

    def undo(self, images: Tensor) -> Tensor:
        return images * self.std + self.mean


@dataclass(frozen=True)
class RealExamples:
    """Some of a split's examples. The split's bytes are shared, never copied."""

    split_images: Tensor
    split_labels: Tensor
    indices: Tensor
    normalisation: Normalisation

    @classmethod
    def of(cls, split: Split, normalisation: Normalisation) -> Self:
        """They live on a GPU if they take under a quarter of it. Otherwise batches travel as needed."""
        images, device = split.images, normalisation.mean.device
        if (
            device.type == "cuda"
            and images.nbytes < torch.cuda.get_device_properties(device).total_memory / 4
        ):
            images = images.to(device)
        return cls(images, split.labels, torch.arange(len(split)), normalisation)

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def class_ids(self) -> Tensor:
        return self.split_labels[self.indices]

    def subset(self, rows: Tensor) -> Self:
        return replace(self, indices=self.indices[rows])

    def batch(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        chosen, device = self.indices[rows], self.normalisation.mean.device
        pixels = send(take(self.split_images, chosen), device) / 255
        return self.normalisation.apply(pixels), send(self.split_labels[chosen], device)


@dataclass(frozen=True)
class ImageSet:
    """Normalised images as they are stored and exported. As examples, each of their tiles counts as one."""

    images: Tensor
    labels: Tensor
    """On the CPU."""
    tiles: int = 1
    soft_labels: Tensor | None = None
    """N×tiles×classes probabilities."""

    def __len__(self) -> int:
        return len(self.images) * self.tiles

    @property
    def class_ids(self) -> Tensor:
        return self.labels.repeat_interleave(self.tiles)

    def tensors(self) -> dict[str, Tensor]:
        soft = {} if self.soft_labels is None else {"soft_labels": self.soft_labels}
        return {"images": self.images, "labels": self.labels} | soft

    @staticmethod
    def of(tensors: dict[str, Tensor], tiles: int, device: torch.device | str = "cpu") -> "ImageSet":
        soft = tensors["soft_labels"].to(device) if "soft_labels" in tensors else None
        return ImageSet(tensors["images"].to(device), tensors["labels"].cpu(), tiles, soft)

    @staticmethod
    def join(sets: Sequence["ImageSet"]) -> "ImageSet":
        soft = [one.soft_labels for one in sets if one.soft_labels is not None]
        return ImageSet(
            torch.cat([one.images for one in sets]),
            torch.cat([one.labels for one in sets]),
            sets[0].tiles,
            torch.cat(soft) if soft else None,
        )

    def batch(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        stored = rows // self.tiles
        images = unpack_tiles(take(self.images, stored), self.tiles, rows % self.tiles)
        if self.soft_labels is None:
            return images, send(take(self.labels, stored), images.device)
        return images, take(self.soft_labels.flatten(0, 1), rows)


def take(tensor: Tensor, rows: Tensor) -> Tensor:
    """Rows of a tensor on any device, chosen on the host without waiting for that device."""
    return tensor.index_select(0, send(rows, tensor.device))
