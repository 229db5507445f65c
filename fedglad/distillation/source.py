"""Examples that are trained on and measured as they are, with no privacy guarantee."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fedglad.compute import Compute
from fedglad.distillation.client_data import SMALLEST_GROUP, Cells, Census, ClientData, Statistic
from fedglad.distillation.clustering import cluster
from fedglad.meter import UNWATCHED, Meter
from fedglad.models.network import Network
from fedglad.seeds import Seed
from fedglad.training.examples import Examples
from fedglad.training.inference import predict
from fedglad.training.trainer import Penalty, Recipe, train

BATCH = 64
MAX_CLUSTERING_FEATURES = 512


@dataclass(frozen=True)
class Members(Cells):
    members: list[Tensor]
    weights: Tensor | None = None
    """How much each of the source's examples counts in a mean. None counts them alike."""


@dataclass(frozen=True)
class _Weighed(Census):
    weights: Tensor


class Source(ClientData):
    def __init__(self, examples: Examples, classes: int, compute: Compute) -> None:
        self._examples, self._classes, self._compute = examples, classes, compute
        self._labels = examples.class_ids

    def __len__(self) -> int:
        return len(self._examples)

    def train(
        self,
        network: Network,
        recipe: Recipe,
        seed: Seed,
        penalty: Penalty | None = None,
        meter: Meter = UNWATCHED,
    ) -> None:
        examples, compute = self._examples, self._compute
        train(network, examples, recipe, seed, compute, rate_flag="--lr-net", penalty=penalty, meter=meter)

    def class_counts(self) -> list[int]:
        return torch.bincount(self._labels, minlength=self._classes).tolist()

    def census(self, judge: Network | None, focus: float) -> Census:
        weights = torch.ones(len(self))
        if judge is not None and focus:
            logits, _ = predict(judge, self._examples, BATCH, self._compute)
            weights -= focus * logits.softmax(1).cpu().gather(1, self._labels[:, None])[:, 0]
        masses = torch.bincount(self._labels, weights, minlength=self._classes).tolist()
        return _Weighed(self.class_counts(), masses, SMALLEST_GROUP, weights)

    def classes(self, labels: Sequence[int]) -> Members:
        return Members(list(labels), [(self._labels == label).nonzero()[:, 0] for label in labels])

    @torch.no_grad()
    def groups(self, sizes: dict[int, int], network: Network, census: Census, seed: Seed) -> Members:
        """Examples are similar if `network` embeds them close together."""
        assert isinstance(census, _Weighed)
        cells, project = Members([], [], census.weights), _Projection(seed.at("projection"))
        for label, rows in zip(sizes, self.classes(list(sizes)).members, strict=True):
            with self._compute.autocast():
                batches = (self._examples.batch(part)[0] for part in rows.split(BATCH))
                points = torch.cat([project(network.embed(images, fused=True)) for images in batches])
            points, weights = points.float().cpu(), census.weights[rows]
            first = torch.multinomial(weights, sizes[label], generator=seed.at(label).generator())
            groups = cluster(points, weights, points[first], census.smallest_group)
            cells.labels.extend([label] * sizes[label])
            cells.members.extend(rows[groups == group] for group in range(sizes[label]))
        return cells

    def mean_images(self, cells: Cells, limit: int | None, seed: Seed) -> Tensor:
        shape = self._examples.batch(torch.tensor([0]))[0].shape[1:]
        return self.means(cells, lambda images, _: images.flatten(1), limit, seed).unflatten(1, shape)

    @torch.no_grad()
    def means(self, cells: Cells, statistic: Statistic, limit: int | None, seed: Seed) -> Tensor:
        assert isinstance(cells, Members)
        chosen = _at_most(cells.members, limit, seed)
        weights = torch.ones(len(self)) if cells.weights is None else cells.weights
        shares = torch.cat([bounded_shares(weights[rows]) for rows in chosen])
        owners, means = torch.repeat_interleave(torch.tensor([len(rows) for rows in chosen])), None
        batches = (column.split(BATCH) for column in (torch.cat(chosen), owners, shares))
        for rows, owner, share in zip(*batches, strict=True):
            with self._compute.autocast():
                values = statistic(self._examples.batch(rows)[0], owner).float()
            if means is None:
                means = values.new_zeros(len(chosen), values.shape[1])
            owner, share = (x.to(values.device, non_blocking=True) for x in (owner, share))
            means.index_add_(0, owner, values * share[:, None])
        assert means is not None
        return means

    def clipping(self, cells: Cells, statistic: Statistic) -> Statistic:
        return lambda rows, owners: rows

    def gradients(
        self, cells: Cells, network: Network, view: Statistic, limit: int, seed: Seed
    ) -> list[Sequence[Tensor]]:
        assert isinstance(cells, Members)
        gradients: list[Sequence[Tensor]] = []
        for cell, rows in enumerate(_at_most(cells.members, limit, seed)):
            images, labels = self._examples.batch(rows)
            with self._compute.autocast():
                logits = network(view(images, torch.full_like(rows, cell)), fused=True).float()
            gradients.append(torch.autograd.grad(F.cross_entropy(logits, labels), list(network.parameters())))
        return gradients

    @property
    def gradient_bound(self) -> None:
        return None

    def reveal(self, sizes: dict[int, int], seed: Seed) -> Tensor:
        chosen = []
        for (label, size), rows in zip(sizes.items(), self.classes(list(sizes)).members, strict=True):
            order = torch.randperm(len(rows), generator=seed.at(label).generator())
            chosen.append(rows[order[torch.arange(size) % len(rows)]])
        return self._examples.batch(torch.cat(chosen))[0]


class _Projection:
    """A fixed random projection, which keeps distances and bounds the memory that clustering takes."""

    def __init__(self, seed: Seed) -> None:
        self._seed = seed
        self._matrix: Tensor | None = None

    def __call__(self, features: Tensor) -> Tensor:
        if features.shape[1] <= MAX_CLUSTERING_FEATURES:
            return features
        if self._matrix is None:
            shape = features.shape[1], MAX_CLUSTERING_FEATURES
            self._matrix = torch.randn(shape, generator=self._seed.generator()).to(features.device)
        return features @ self._matrix


def bounded_shares(weights: Tensor) -> Tensor:
    """Shares in proportion to `weights`, evened out until none exceeds that of one in the smallest group."""
    shares, even = weights / weights.sum(), 1 / len(weights)
    excess, allowed = float(shares.max()) - even, max(1 / SMALLEST_GROUP - even, 0)
    return shares if excess <= allowed else even + (shares - even) * (allowed / excess)


def _at_most(members: Sequence[Tensor], limit: int | None, seed: Seed) -> list[Tensor]:
    generator = seed.generator()
    return [
        rows
        if limit is None or len(rows) <= limit
        else rows[torch.randperm(len(rows), generator=generator)[:limit]]
        for rows in members
    ]
