"""Matching mean embeddings: of whole classes (`dm`; Zhao and Bilen, 2023), or of groups within them."""

from abc import abstractmethod
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fedglad.distillation.objectives.base import Objective, Pairing, Problem
from fedglad.distillation.split_backward import Target
from fedglad.models.network import Network
from fedglad.seeds import Seed
from fedglad.training.augmentation import Draw


class MeanMatching(Objective):
    """Σ over cells of ‖mean h(real) − mean h(synthetic)‖², with both sides of a cell augmented alike."""

    @property
    @abstractmethod
    def pairing(self) -> Pairing: ...

    def measure(self, seed: Seed, position: float) -> Target:
        problem, pairing = self.problem, self.pairing
        network = problem.networks.draw(seed.at("network"), position)
        draw = problem.augmentation.draw(len(pairing.pictures), seed.at("augmentation").generator())
        means = problem.data.means(
            pairing.cells,
            lambda images, cells: network.embed(draw.apply(images, cells), fused=True),
            problem.settings.batch_real,
            seed.at("batch"),
        )
        return MeanEmbeddings(problem, pairing, network, draw, means)


class DistributionMatching(MeanMatching):
    @property
    def pairing(self) -> Pairing:
        return self.problem.by_class


class GroupMatching(MeanMatching):
    @property
    def pairing(self) -> Pairing:
        return self.problem.by_group


@dataclass(frozen=True)
class MeanEmbeddings:
    problem: Problem
    pairing: Pairing
    network: Network
    draw: Draw
    means: Tensor

    @property
    def terms(self) -> list[int]:
        return self.pairing.pictures

    def score(self, pictures: Tensor, rows: slice) -> Tensor:
        settings, owners = self.problem.settings, self.pairing.owners[rows]
        with self.problem.compute.autocast():
            embeddings = self.network.embed(self.draw.apply(pictures, owners), fused=True).float()
        first, last = int(owners[0]), int(owners[-1])
        averaging = averaging_matrix(owners - first).to(pictures.device, non_blocking=True)
        errors = averaging @ embeddings - self.means[first : last + 1]
        loss = errors.square().sum()
        if settings.match_logits:
            loss = loss + F.linear(errors, self.network.classifier.weight).square().sum()
        if settings.ce_weight:
            logits, labels = self.network.classifier(embeddings), self.problem.picture_labels[rows]
            entropies = averaging @ F.cross_entropy(logits, labels, reduction="none")
            loss = loss + settings.ce_weight * errors.shape[1] * entropies.sum()
        return loss


def averaging_matrix(owners: Tensor) -> Tensor:
    """The matrix that takes rows to the means of their cells, which `owners` numbers from 0."""
    membership = F.one_hot(owners).T.to(torch.get_default_dtype())
    return membership / membership.sum(1, keepdim=True)
