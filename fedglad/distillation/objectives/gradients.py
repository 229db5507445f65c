"""Gradient matching (`dc`; Zhao, Mopuri and Bilen, 2021)."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fedglad.core.seeds import Seed
from fedglad.distillation.objectives.base import Objective, Problem, Queries
from fedglad.distillation.split_backward import Target
from fedglad.models.network import Network
from fedglad.privacy.clipping import clip
from fedglad.training.augmentation import Draw

EPSILON = 1e-6


class GradientMatching(Objective):
    """Σ over classes of the distance between the cross-entropy gradients of real and synthetic images."""

    queries = Queries(by_class=1)

    def measure(self, seed: Seed, position: float) -> Target:
        problem, cells = self.problem, self.problem.by_class.cells
        network = problem.networks.draw(seed.at("network"), position).requires_grad_(True)
        draw = problem.augmentation.draw(len(cells.labels), seed.at("augmentation").generator())
        real = problem.data.gradients(
            cells, network, draw.apply, problem.settings.fitting.batch_real, seed.at("batch")
        )
        return ClassGradients(problem, network, draw, real)


@dataclass(frozen=True)
class ClassGradients:
    problem: Problem
    network: Network
    draw: Draw
    real: list[Sequence[Tensor]]

    @property
    def terms(self) -> list[int]:
        return self.problem.by_class.pictures

    def score(self, pictures: Tensor, rows: slice) -> Tensor:
        owners = self.problem.by_class.owners[rows]
        cells, sizes = (column.tolist() for column in owners.unique_consecutive(return_counts=True))
        batches = self.draw.apply(pictures, owners).split(sizes)
        loss = pictures.new_zeros(())
        for cell, batch, labels in zip(
            cells, batches, self.problem.picture_labels[rows].split(sizes), strict=True
        ):
            synthetic = self._mean_gradient(batch, labels)
            loss = loss + distance(self.real[cell], synthetic, self.problem.settings.fitting.dis_metric)
        return loss

    def _mean_gradient(self, pictures: Tensor, labels: Tensor) -> Sequence[Tensor]:
        """If real examples' gradients were clipped, so is each picture's."""
        if (bound := self.problem.data.gradient_bound) is None:
            return self._gradient(pictures, labels)
        each = [self._gradient(*one) for one in zip(pictures.split(1), labels.split(1), strict=True)]
        rows = torch.stack([torch.cat([part.flatten() for part in gradient]) for gradient in each])
        parts = clip(rows, bound).mean(0).split([part.numel() for part in each[0]])
        return list(map(Tensor.view_as, parts, each[0]))

    def _gradient(self, pictures: Tensor, labels: Tensor) -> Sequence[Tensor]:
        with self.problem.compute.autocast():
            entropy = F.cross_entropy(self.network(pictures), labels)
        return torch.autograd.grad(entropy, list(self.network.parameters()), create_graph=True)


def distance(real: Sequence[Tensor], synthetic: Sequence[Tensor], metric: str) -> Tensor:
    if metric == "ours":  # the paper's: each output's filter or row counts once, and biases not at all
        pairs = [
            (a.flatten(1), b.flatten(1)) for a, b in zip(real, synthetic, strict=True) if a.dim() in (2, 4)
        ]
        return torch.cat([_one_minus_cosine(a, b) for a, b in pairs]).sum()
    a, b = (torch.cat([gradient.flatten() for gradient in side]) for side in (real, synthetic))
    return (a - b).square().sum() if metric == "mse" else _one_minus_cosine(a, b)


def _one_minus_cosine(a: Tensor, b: Tensor) -> Tensor:
    return 1 - (a * b).sum(-1) / (a.norm(dim=-1) * b.norm(dim=-1) + EPSILON)
