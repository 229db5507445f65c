"""Which examples a job trains on, and in which batches. Both follow from the settings alone."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fedglad.config.train import TrainSettings
from fedglad.core.errors import InputError
from fedglad.core.seeds import Seed

FIXED = Seed(0).at("fixed")
"""Blocks and test subsets ignore --seed, so that every job means the same ones."""


def choose_rows(count: int, settings: TrainSettings) -> Tensor:
    """The job's blocks, concatenated, or a seeded fraction of them."""
    blocks = settings.data.blocks or 1
    if blocks > count:
        raise InputError(f"--blocks {blocks} is more than the {count:,} training examples. Lower it.")
    cut = torch.randperm(count, generator=FIXED.at("blocks").generator()).tensor_split(blocks)
    rows = torch.cat([cut[block].sort().values for block in settings.data.chosen_blocks])
    wanted = max(round(settings.data.fraction * len(rows)), 1)
    return rows[some_of(len(rows), wanted, Seed(settings.compute.seed).at("fraction"))]


def some_of(count: int, wanted: int, seed: Seed) -> Tensor:
    """Up to `wanted` of `count` places, in order."""
    return torch.randperm(count, generator=seed.generator())[:wanted].sort().values


def check_points(points: tuple[int, ...], rows: Tensor, flag: str) -> Tensor:
    """The points, once each is known to be among the rows."""
    if absent := sorted(set(points).difference(rows.tolist() if points else ())):
        raise InputError(
            f"{flag} names row {absent[0]}, which is not among the {len(rows):,} that are trained on. "
            f"Those run from {int(rows.min())} to {int(rows.max())}."
        )
    return torch.tensor(sorted(set(points)), dtype=torch.int64)


@dataclass(frozen=True, eq=False)
class Batches:
    """A sequence in which each batch is a function of its step, so that a resume needs no state."""

    rows: Tensor
    size: int
    poisson: bool
    seed: Seed
    removed: Tensor
    """Rows that are drawn as ever, and then dropped."""

    @property
    def per_epoch(self) -> int:
        return math.ceil(len(self.rows) / self.size)

    @property
    def rate(self) -> float:
        return min(1.0, self.size / len(self.rows))

    @property
    def members(self) -> Tensor:
        return self._kept(self.rows)

    def at(self, step: int) -> Tensor:
        if self.poisson:
            chances = torch.rand(len(self.rows), generator=self.seed.at("lot", step).generator())
            return self._kept(self.rows[chances < self.rate])
        epoch, place = divmod(step, self.per_epoch)
        return self._kept(
            self.rows[_epoch(len(self.rows), self.per_epoch, self.seed.at("order", epoch))[place]]
        )

    def _kept(self, rows: Tensor) -> Tensor:
        return rows[~torch.isin(rows, self.removed)]


@functools.lru_cache(maxsize=1)
def _epoch(count: int, batches: int, seed: Seed) -> tuple[Tensor, ...]:
    return torch.randperm(count, generator=seed.generator()).tensor_split(batches)
