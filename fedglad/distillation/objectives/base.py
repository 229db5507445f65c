"""What an objective is given, and what it must offer."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from fedglad.config.distill import DistillSettings
from fedglad.core.compute import Compute
from fedglad.core.devices import send
from fedglad.core.seeds import Seed
from fedglad.distillation.allocation import spread
from fedglad.distillation.client_data import Cells, ClassCounts, ClientData, HeadData
from fedglad.distillation.features.base import Features
from fedglad.distillation.split_backward import Target
from fedglad.models.network import Network
from fedglad.training.augmentation import Augmentation


@dataclass(frozen=True)
class Trajectory:
    """A model before and after training on real data."""

    start: Network
    end: Network


@dataclass(frozen=True)
class Pairing:
    """Cells of real examples, and how many consecutive pictures stand for each."""

    cells: Cells
    pictures: list[int]

    @cached_property
    def owners(self) -> Tensor:
        """Each picture's cell."""
        return torch.repeat_interleave(torch.tensor(self.pictures))


@dataclass(frozen=True)
class Problem:
    """One set to distil. Its pictures are ordered by class; with tiles, an image holds several."""

    settings: DistillSettings
    compute: Compute
    seed: Seed
    images_per_class: dict[int, int]
    networks: Features
    augmentation: Augmentation
    source: ClientData | None = None
    """None where a server distils from weights alone."""
    class_totals: ClassCounts | None = None
    trajectory: Trajectory | None = None
    clients: HeadData | None = None
    """All clients' examples together, where a server fits the set for them."""

    @property
    def data(self) -> ClientData:
        assert self.source is not None
        return self.source

    @property
    def pictures_per_class(self) -> dict[int, int]:
        return {
            label: count * self.settings.synthesis.tiles for label, count in self.images_per_class.items()
        }

    @cached_property
    def image_labels(self) -> Tensor:
        labels, counts = (torch.tensor(column) for column in zip(*self.images_per_class.items(), strict=True))
        return labels.repeat_interleave(counts)

    @cached_property
    def picture_labels(self) -> Tensor:
        return send(self.image_labels.repeat_interleave(self.settings.synthesis.tiles), self.compute.device)

    @cached_property
    def by_class(self) -> Pairing:
        return Pairing(self.data.classes(list(self.images_per_class)), list(self.pictures_per_class.values()))

    @cached_property
    def by_group(self) -> Pairing:
        class_totals, pictures = self.class_totals or self.data.class_totals(), self.pictures_per_class
        room = [max(count // class_totals.smallest_cluster, 1) for count in class_totals.counts]
        clusters = {label: min(wanted, room[label]) for label, wanted in pictures.items()}
        cells = self.data.clusters(clusters, self.networks.reference, class_totals, self.seed.at("groups"))
        return Pairing(
            cells, [size for label in clusters for size in spread(pictures[label], clusters[label])]
        )


@dataclass(frozen=True)
class Queries:
    """How often one measurement calls `means` or `gradients` of a client's data, for each kind of cell."""

    by_class: int = 0
    by_cluster: int = 0


class Objective(ABC):
    queries: ClassVar[Queries | None] = None
    """A private run's ledger follows from them, and pays for no others. None cannot be private."""
    needs_trajectory = False
    """Whether it matches a stretch of training, which the caller must then provide."""
    federated = False
    """Whether its measurements add up over clients, so that the server fits one set, by `problem.clients`."""
    by_cluster = False
    """Whether each image stands for a cluster of its own, so that a measurement reads every example."""
    augmentation: str | None = None
    """Its own families, in place of those that --augment-matching gives."""
    rate_flags: ClassVar[tuple[str, ...]] = ()
    """The learning rates of its own parameters."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    @abstractmethod
    def measure(self, seed: Seed, position: float) -> Target:
        """Measure once: the only step that touches real data. `position` spreads measurements over 0 to 1."""

    def after_step(self) -> None:
        """Update any parameters of the objective's own, from the gradients that scoring left."""

    def see(self, pictures: Tensor) -> None:
        """If `federated`, hear of the set's pictures before the first step and after each."""

    @property
    def soft_labels(self) -> Tensor | None:
        """Each picture's probabilities, if the objective learns them."""
        return None
