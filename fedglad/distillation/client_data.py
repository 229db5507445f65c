"""Real examples behind a narrow door: they can be trained on and measured, but not read.

Methods and objectives see only this interface, so a private source can stand in for a plain one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from fedglad.core.compute import Compute
from fedglad.core.meter import Meter
from fedglad.core.records import Tensors
from fedglad.core.seeds import Seed
from fedglad.models.backbones import Backbone
from fedglad.models.network import Network
from fedglad.models.stack import Stack, stack_size
from fedglad.training.trainer import Penalty, Recipe

SMALLEST_CLUSTER = 5
"""No image is started from, or fitted to, fewer examples than this."""

Statistic = Callable[[Tensor, Tensor], Tensor]
"""A row of numbers for each image, given the images and the cell of each."""


@dataclass(frozen=True)
class Cells:
    """Disjoint sets of examples, each within one class. Only the source that made them can measure them."""

    labels: list[int]


@dataclass(frozen=True)
class ClassCounts:
    """What a source holds, by class."""

    counts: list[int]
    smallest_cluster: int


@dataclass(frozen=True)
class Heads:
    """Linear classifiers, each over the embedding of a network of its own."""

    networks: Sequence[Network]
    weights: Tensor
    """For each, a row for each feature and a last one of biases, and a column for each of `classes`."""
    classes: Tensor

    def embed(self, images: Tensor, compute: Compute) -> Tensor:
        """Each network's features of its own row of images."""
        networks, pixels = self.networks, images[0, :, 0].numel()
        with compute.autocast():
            if compute.stacks and 1 < len(networks) <= stack_size(networks[0], pixels) and self._stack:
                return self._stack.embed(images).float()
            pairs = zip(networks, images, strict=True)
            return torch.stack([network.embed(own, fused=True) for network, own in pairs]).float()

    @cached_property
    def _stack(self) -> Stack | None:
        """A network without its norms is unlike the others."""
        return Stack(self.networks) if len({len(x.state_dict()) for x in self.networks}) == 1 else None


class HeadData(Protocol):
    """Measurements that add up over clients, so one client and a whole federation answer alike."""

    def class_counts(self) -> list[int]: ...

    def head_statistics(self, heads: Heads, limit: int, seed: Seed) -> Tensor:
        """For each head, means over a draw of `limit` examples, in a row for each of the head's.

        The columns are the gradient of its cross-entropy, then the features, then their squares. The last
        feature is 1, so its mean is the share of the examples that were measured.
        """


class ClientData(Protocol):
    gradient_bound: float | None = None
    """The norm to which `gradients` clips each example's, if it does."""

    def __len__(self) -> int:
        """The size that weighs this client in averages."""

    def train(
        self, network: Network, recipe: Recipe, seed: Seed, penalty: Penalty | None, meter: Meter
    ) -> None: ...

    def class_counts(self) -> list[int]: ...

    def class_totals(self) -> ClassCounts:
        """The examples that can be distilled."""

    def classes(self, labels: Sequence[int]) -> Cells: ...

    def clusters(
        self, sizes: dict[int, int], network: Network | None, class_totals: ClassCounts, seed: Seed
    ) -> Cells:
        """Cut each class into `sizes[label]` clusters of similar examples."""

    def mean_images(self, cells: Cells, limit: int | None, seed: Seed) -> Tensor: ...

    def means(self, cells: Cells, statistic: Statistic, limit: int | None, seed: Seed) -> Tensor:
        """Each cell's mean of a statistic, over about `limit` of its members at most."""

    def clipping(self, cells: Cells, statistic: Statistic) -> Statistic:
        """What `means` does to each row of the statistic, so that synthetic rows can be treated alike."""
        return lambda rows, owners: rows

    def gradients(
        self, cells: Cells, network: Network, view: Statistic, limit: int, seed: Seed
    ) -> list[Sequence[Tensor]]:
        """The gradient of each cell's mean cross-entropy, with its images seen through `view`."""

    def sums(self, backbone: Backbone) -> Tensors:
        """Of the backbone's features, as `distillation.sums` describes."""

    def withheld(self) -> list[int]:
        """The classes that `sums` leaves out, having too few examples to hide any. Noise hides them all."""
        return []

    def reveal(self, sizes: dict[int, int], seed: Seed) -> Tensor:
        """Real images of each class, repeated if it has too few. Only `--pix-init real` asks for them."""

    def copies(self, pictures: Tensor) -> Tensor:
        """Which pictures must be withheld, as copies of an example. Noise leaves a private source none."""
        return torch.zeros(len(pictures), dtype=torch.bool)
