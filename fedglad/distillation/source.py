"""Examples that are trained on and measured as they are, with no privacy guarantee."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from fedglad.core.compute import Compute
from fedglad.core.devices import send
from fedglad.core.meter import Meter
from fedglad.core.records import Tensors
from fedglad.core.seeds import Seed
from fedglad.data.duplicates import duplicate_ids
from fedglad.distillation.client_data import (
    SMALLEST_CLUSTER,
    Cells,
    ClassCounts,
    ClientData,
    Heads,
    Statistic,
)
from fedglad.distillation.clustering import cluster
from fedglad.distillation.sums import exact_sums
from fedglad.models.backbones import Backbone
from fedglad.models.network import Network
from fedglad.privacy.copies import CopyDetector
from fedglad.training.examples import Examples, RealExamples, in_order, take
from fedglad.training.inference import predict
from fedglad.training.trainer import Penalty, Recipe, train

CPU_BATCH, GPU_BATCH = 64, 512
"""Examples that are measured at once: few enough for a CPU's cache, or enough to occupy a GPU."""
MAX_CLUSTERING_FEATURES, THUMBNAIL_SIDE = 512, 16
LEAST_LIKENESS = 0.88
"""A picture that correlates less with every example is merely noisy, though no mean of them explains it."""
HELD_OUT = 10
"""One in this many examples of each class is kept for validation, where the server has none."""


@dataclass(frozen=True)
class Members(Cells):
    members: list[Tensor]


class Source(ClientData):
    """Duplicates count as one example wherever images are made, so that no minimum is met by copies."""

    def __init__(self, examples: Examples, classes: int, compute: Compute) -> None:
        self.examples, self._classes, self._compute = examples, classes, compute
        self._labels = examples.class_ids
        self._batch = CPU_BATCH if compute.device.type == "cpu" else GPU_BATCH

    def __len__(self) -> int:
        return len(self.examples)

    def train(
        self, network: Network, recipe: Recipe, seed: Seed, penalty: Penalty | None, meter: Meter
    ) -> None:
        examples, compute = self.examples, self._compute
        train(network, examples, recipe, seed, compute, rate_flag="--lr-net", penalty=penalty, meter=meter)

    def class_counts(self) -> list[int]:
        return torch.bincount(self._labels, minlength=self._classes).tolist()

    def class_totals(self) -> ClassCounts:
        counts = torch.bincount(self._labels[self._distinct], minlength=self._classes)
        return ClassCounts(counts.tolist(), SMALLEST_CLUSTER)

    def classes(self, labels: Sequence[int]) -> Members:
        rows = self._distinct
        return Members(list(labels), [rows[self._labels[rows] == label] for label in labels])

    @torch.no_grad()
    def embeddings(self, rows: Tensor, network: Network) -> Tensor:
        """On the CPU. A fixed random projection keeps their distances, and bounds the memory they take."""
        width = network.classifier.in_features
        wide = width > MAX_CLUSTERING_FEATURES
        projection = torch.randn(width, MAX_CLUSTERING_FEATURES * wide, generator=Seed(0).generator())
        parts = (self._embed(network, part).cpu() for part in rows.split(self._batch))
        return torch.cat([part @ projection if wide else part for part in parts])

    def clusters(
        self, sizes: dict[int, int], network: Network | None, class_totals: ClassCounts, seed: Seed
    ) -> Members:
        """Examples are similar if `network` embeds them close together or, with none, if they look alike."""
        cells = Members([], [])
        for label, rows in zip(sizes, self.classes(list(sizes)).members, strict=True):
            points = self.embeddings(rows, network) if network else self._thumbnails(rows)
            found = cluster(points, sizes[label], class_totals.smallest_cluster, seed.at(label))
            cells.labels.extend([label] * sizes[label])
            cells.members.extend(rows[found == k] for k in range(sizes[label]))
        return cells

    def mean_images(self, cells: Cells, limit: int | None, seed: Seed) -> Tensor:
        shape = self.examples.batch(torch.tensor([0]))[0].shape[1:]
        return self.means(cells, lambda images, _: images.flatten(1), limit, seed).unflatten(1, shape)

    @torch.no_grad()
    def means(self, cells: Cells, statistic: Statistic, limit: int | None, seed: Seed) -> Tensor:
        assert isinstance(cells, Members)
        chosen = _at_most(cells.members, limit, seed)
        shares = torch.cat([torch.full((len(rows),), 1 / len(rows)) for rows in chosen])
        owners, means = torch.repeat_interleave(torch.tensor([len(rows) for rows in chosen])), None
        batches = (column.split(self._batch) for column in (torch.cat(chosen), owners, shares))
        for rows, owner, share in zip(*batches, strict=True):
            with self._compute.autocast():
                values = statistic(self.examples.batch(rows)[0], owner).float()
            if means is None:
                means = values.new_zeros(len(chosen), values.shape[1])
            owner, share = (send(x, values.device) for x in (owner, share))
            means.index_add_(0, owner, values * share[:, None])
        assert means is not None
        return means

    def gradients(
        self, cells: Cells, network: Network, view: Statistic, limit: int, seed: Seed
    ) -> list[Sequence[Tensor]]:
        assert isinstance(cells, Members)
        gradients: list[Sequence[Tensor]] = []
        for cell, rows in enumerate(_at_most(cells.members, limit, seed)):
            images, labels = self.examples.batch(rows)
            with self._compute.autocast():
                logits = network(view(images, torch.full_like(rows, cell)), fused=True).float()
            gradients.append(torch.autograd.grad(F.cross_entropy(logits, labels), list(network.parameters())))
        return gradients

    def sums(self, backbone: Backbone) -> Tensors:
        assert isinstance(self.examples, RealExamples)
        rows = self._distinct[~torch.isin(self._labels[self._distinct], torch.tensor(self.withheld()))]
        return exact_sums(backbone, self.examples.subset(rows), self._classes, self._compute)

    def withheld(self) -> list[int]:
        return [
            label for label, count in enumerate(self.class_totals().counts) if 0 < count < SMALLEST_CLUSTER
        ]

    def reveal(self, sizes: dict[int, int], seed: Seed) -> Tensor:
        chosen = []
        for label, size in sizes.items():
            rows = (self._labels == label).nonzero()[:, 0]
            order = torch.randperm(len(rows), generator=seed.at(label).generator())
            chosen.append(rows[order[torch.arange(size) % len(rows)]])
        return self.examples.batch(torch.cat(chosen))[0]

    def copies(self, pictures: Tensor) -> Tensor:
        assert isinstance(self.examples, RealExamples)
        pixels = self.examples.normalisation.undo
        detector = CopyDetector(pixels(images) for images, _ in in_order(self.examples, self._batch))
        found = detector.compare(pixels(pictures))
        return found.copies & (found.likeness > LEAST_LIKENESS)

    @torch.no_grad()
    def head_statistics(self, heads: Heads, limit: int, seed: Seed) -> Tensor:
        """Zero for a mere handful of examples. Even a larger draw can give away one example's features."""
        total, draws = F.pad(torch.zeros_like(heads.weights), (0, 2)), seed.generator()
        rows = self._distinct[torch.isin(self._labels[self._distinct], heads.classes)]
        if len(rows) < SMALLEST_CLUSTER:
            return total
        orders = [torch.randperm(len(rows), generator=draws) for _ in heads.networks]
        rows = rows[torch.stack(orders)[:, : max(limit, SMALLEST_CLUSTER)]]
        for part in rows.split(self._batch, 1):
            images, labels = (x.unflatten(0, part.shape) for x in self.examples.batch(part.flatten()))
            features = F.pad(heads.embed(images, self._compute), (0, 1), value=1)
            right = labels[..., None] == send(heads.classes, labels.device)
            errors = (features @ heads.weights).softmax(2) - right.float()
            moments = torch.stack([features.sum(1), features.square().sum(1)], 2)
            total += torch.cat([features.mT @ errors, moments], 2) / rows.shape[1]
        return total

    @cached_property
    def split(self) -> tuple["Source", "Source"]:
        """The examples that a set is fitted to, and those that judge it. Duplicates are left out of both."""
        assert isinstance(self.examples, RealExamples)
        rows = self._distinct[torch.randperm(len(self._distinct), generator=Seed(0).generator())]
        by_class = [rows[self._labels[rows] == label] for label in range(self._classes)]
        held = torch.cat([members[HELD_OUT::HELD_OUT] for members in by_class])
        fitted, judging = (self.examples.subset(part) for part in (rows[~torch.isin(rows, held)], held))
        return Source(fitted, self._classes, self._compute), Source(judging, self._classes, self._compute)

    def hits(self, network: Network) -> Tensor:
        """How many examples of each class the network recognises, and below that how many there are."""
        right = torch.zeros(0, dtype=torch.bool)
        if len(self):
            right = (
                predict(network, self.examples, self._batch, self._compute)[0].argmax(1).cpu() == self._labels
            )
        counted = (self._labels[right], self._labels)
        return torch.stack([torch.bincount(labels, minlength=self._classes) for labels in counted]).float()

    @cached_property
    def _distinct(self) -> Tensor:
        """The rows of each picture's first copy in its class."""
        rows = torch.arange(len(self))
        if not isinstance(examples := self.examples, RealExamples) or not len(self):
            return rows
        ids = duplicate_ids(*(take(examples.split_images, part) for part in examples.indices.split(4096)))
        keys, places = (ids * self._classes + self._labels).unique(return_inverse=True)
        return torch.full_like(keys, len(self)).scatter_reduce(0, places, rows, "amin").sort().values

    def _thumbnails(self, rows: Tensor) -> Tensor:
        batches = (self.examples.batch(part)[0] for part in rows.split(self._batch))
        return torch.cat([F.avg_pool2d(x, x.shape[2] // THUMBNAIL_SIDE).flatten(1).cpu() for x in batches])

    def _embed(self, network: Network, rows: Tensor) -> Tensor:
        with self._compute.autocast():
            return network.embed(self.examples.batch(rows)[0], fused=True).float()


def _at_most(members: Sequence[Tensor], limit: int | None, seed: Seed) -> list[Tensor]:
    generator = seed.generator()
    return [
        rows
        if limit is None or len(rows) <= limit
        else rows[torch.randperm(len(rows), generator=generator)[:limit]]
        for rows in members
    ]
