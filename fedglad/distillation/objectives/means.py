"""Matching mean embeddings: of whole classes (`dm`; Zhao and Bilen, 2023), or of groups within them."""

import math
from abc import abstractmethod
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fedglad.distillation.client_data import Statistic
from fedglad.distillation.objectives.base import Objective, Pairing, Problem
from fedglad.distillation.split_backward import Target
from fedglad.models.network import Network
from fedglad.seeds import Seed
from fedglad.training.augmentation import Draw

THUMBNAIL_SIDE = 8


class MeanMatching(Objective):
    """Σ over cells of ‖mean h(real) − mean h(synthetic)‖², with both sides of a cell augmented alike."""

    @property
    @abstractmethod
    def pairing(self) -> Pairing: ...

    def measure(self, seed: Seed, position: float) -> Target:
        problem, pairing = self.problem, self.pairing
        network = problem.networks.draw(seed.at("network"), position)
        draw = problem.augmentation.draw(len(pairing.pictures), seed.at("augmentation").generator())

        def features(images: Tensor, cells: Tensor) -> Tensor:
            return _features(network, draw.apply(images, cells), problem.settings.pixel_weight)

        means = problem.data.means(pairing.cells, features, problem.settings.batch_real, seed.at("batch"))
        clipping = problem.data.clipping(pairing.cells, features)
        return MeanEmbeddings(problem, pairing, network, draw, self.adjusted(means), clipping)

    def adjusted(self, means: Tensor) -> Tensor:
        return means


class DistributionMatching(MeanMatching):
    @property
    def pairing(self) -> Pairing:
        return self.problem.by_class


class GroupMatching(MeanMatching):
    @property
    def pairing(self) -> Pairing:
        return self.problem.by_group

    def adjusted(self, means: Tensor) -> Tensor:
        """Averaging shrinks a class towards its centre. Stretching gives it back its spread."""
        _, classes = torch.tensor(self.pairing.cells.labels).unique(return_inverse=True)
        averaging = averaging_matrix(classes)[classes].to(means.device, non_blocking=True)
        return means + self.problem.settings.stretch * (means - averaging @ means)


@dataclass(frozen=True)
class MeanEmbeddings:
    problem: Problem
    pairing: Pairing
    network: Network
    draw: Draw
    means: Tensor
    clipping: Statistic

    @property
    def terms(self) -> list[int]:
        return self.pairing.pictures

    def score(self, pictures: Tensor, rows: slice) -> Tensor:
        settings, owners = self.problem.settings, self.pairing.owners[rows]
        with self.problem.compute.autocast():
            features = _features(self.network, self.draw.apply(pictures, owners), settings.pixel_weight)
        first, last = int(owners[0]), int(owners[-1])
        averaging = averaging_matrix(owners - first).to(pictures.device, non_blocking=True)
        errors = averaging @ self.clipping(features, owners) - self.means[first : last + 1]
        loss, width = errors.square().sum(), self.network.classifier.in_features
        if settings.match_logits:
            loss = loss + F.linear(errors[:, :width], self.network.classifier.weight).square().sum()
        if settings.margin_weight and (reference := self.problem.networks.reference):
            with self.problem.compute.autocast():
                logits = reference(pictures, fused=True).float()
            misses = margin_errors(logits, self.problem.picture_labels[rows], settings.margin)
            loss = loss + settings.margin_weight * width * (averaging @ misses).sum()
        return loss


def _features(network: Network, images: Tensor, pixel_weight: float) -> Tensor:
    """The embedding, then a thumbnail whose mean squared error counts `pixel_weight` times as much."""
    embeddings = network.embed(images, fused=True).float()
    if not pixel_weight:
        return embeddings
    thumbnails = F.avg_pool2d(images, images.shape[2] // THUMBNAIL_SIDE).flatten(1)
    scale = math.sqrt(pixel_weight * embeddings.shape[1] / thumbnails.shape[1])
    return torch.cat([embeddings, scale * thumbnails], dim=1)


def margin_errors(logits: Tensor, labels: Tensor, margin: float) -> Tensor:
    """How far each image's log-odds for its class are from `margin`, as a Huber loss.

    Cross-entropy would make images ever easier. Images just inside a boundary teach where it is.
    """
    own = labels[:, None]
    log_odds = logits.gather(1, own)[:, 0] - logits.scatter(1, own, -torch.inf).logsumexp(1)
    return F.smooth_l1_loss(log_odds, torch.full_like(log_odds, margin), reduction="none")


def averaging_matrix(owners: Tensor) -> Tensor:
    """The matrix that takes rows to the means of their cells, which `owners` numbers from 0."""
    membership = F.one_hot(owners).T.to(torch.get_default_dtype())
    return membership / membership.sum(1, keepdim=True)
