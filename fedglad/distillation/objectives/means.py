"""Matching mean embeddings: of whole classes (`dm`; Zhao and Bilen, 2023), or of clusters within them."""

import math
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from fedglad.core.devices import send
from fedglad.core.seeds import Seed
from fedglad.distillation.client_data import Statistic
from fedglad.distillation.objectives.base import Objective, Pairing, Queries
from fedglad.distillation.split_backward import Target
from fedglad.models.network import Network
from fedglad.training.augmentation import Draw

THUMBNAIL_SIDE, THUMBNAIL_WEIGHT = 8, 0.1
MARGIN, MARGIN_WEIGHT = 2.5, 0.002


class DistributionMatching(Objective):
    """Σ over cells of ‖mean h(real) − mean h(synthetic)‖², with both sides of a cell augmented alike."""

    queries = Queries(by_class=1)

    @property
    def pairing(self) -> Pairing:
        return self.problem.by_group if self.by_cluster else self.problem.by_class

    def measure(self, seed: Seed, position: float) -> Target:
        problem, pairing = self.problem, self.pairing
        network = problem.networks.draw(seed.at("network"), position)
        draw = problem.augmentation.draw(len(pairing.pictures), seed.at("augmentation").generator())
        features = partial(self._statistic, network, draw)
        means = problem.data.means(
            pairing.cells, features, problem.settings.fitting.batch_real, seed.at("batch")
        )
        return MeanEmbeddings(self, network, draw, means, problem.data.clipping(pairing.cells, features))

    def embed(self, network: Network, images: Tensor) -> Tensor:
        return network.embed(images, fused=True).float()

    def penalties(self, pictures: Tensor, rows: slice) -> Tensor | None:
        """A further loss for each picture, which is averaged within its cell."""
        return None

    def _statistic(self, network: Network, draw: Draw, images: Tensor, cells: Tensor) -> Tensor:
        return self.embed(network, draw.apply(images, cells))


class ClusterMatching(DistributionMatching):
    """Each picture stands for a cluster of similar examples, and lies a margin inside its class."""

    queries = Queries(by_cluster=1)
    by_cluster = True

    def embed(self, network: Network, images: Tensor) -> Tensor:
        """With a thumbnail, since normalisation hides brightness from the embedding."""
        embeddings = super().embed(network, images)
        thumbnails = F.avg_pool2d(images, images.shape[2] // THUMBNAIL_SIDE).flatten(1)
        scale = math.sqrt(THUMBNAIL_WEIGHT * embeddings.shape[1] / thumbnails.shape[1])
        return torch.cat([embeddings, scale * thumbnails], dim=1)

    def penalties(self, pictures: Tensor, rows: slice) -> Tensor | None:
        if (reference := self.problem.networks.reference) is None:
            return None
        logits = reference(pictures, fused=True).float()
        misses = margin_errors(logits, self.problem.picture_labels[rows], MARGIN)
        return MARGIN_WEIGHT * reference.classifier.in_features * misses


@dataclass(frozen=True)
class MeanEmbeddings:
    objective: DistributionMatching
    network: Network
    draw: Draw
    means: Tensor
    clipping: Statistic

    @property
    def terms(self) -> list[int]:
        return self.objective.pairing.pictures

    def score(self, pictures: Tensor, rows: slice) -> Tensor:
        problem, owners = self.objective.problem, self.objective.pairing.owners[rows]
        with problem.compute.autocast():
            features = self.objective.embed(self.network, self.draw.apply(pictures, owners))
            penalties = self.objective.penalties(pictures, rows)
        first, last = int(owners[0]), int(owners[-1])
        averaging = send(averaging_matrix(owners - first), pictures.device)
        errors = averaging @ self.clipping(features, owners) - self.means[first : last + 1]
        loss = errors.square().sum()
        return loss if penalties is None else loss + (averaging @ penalties).sum()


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
