"""Fitting a set to classify real data (`ridge`; after FRePo, Zhou et al., and RFAD, Loo et al., 2022).

With the set's features S, centred on their mean c, and its labels Y less 1/C:

    K = S·Sᵀ    W = Sᵀ·(K + λ·tr(K)/n·I)⁻¹·Y    loss = cross-entropy(exp(t)·(φ(x) − c)·W + log prior, y)

Real examples (x, y) meet the set only in that linear head. So clients return the loss's gradient to the head,
which adds up exactly however their classes differ, and the server carries it back to the set.

Alone, that loss is met by caricatures, which a network that learns its own features overfits. So each
feature's mean and deviation over the set are also held to the data's.
"""

from collections import deque
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fedglad.core.seeds import Seed
from fedglad.distillation.client_data import Heads
from fedglad.distillation.objectives.base import Objective, Problem
from fedglad.distillation.split_backward import Target
from fedglad.models.network import Network
from fedglad.training.augmentation import Draw

RIDGE = 0.3
MOMENTS_WEIGHT = 30.0
HEADS_AT_ONCE = 4
"""An exchange asks for this many steps' gradients. Momentum spans ten steps, so they are hardly stale."""
FIRST_LOG_SCALE, FIRST_LABEL_LOGIT = 2.0, 4.0
OWN_RATE = 0.02


class Ridge(Objective):
    federated = True
    augmentation = "flip_shift"

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        assert problem.clients is not None
        self.clients, device = problem.clients, problem.compute.device
        self.classes, places = problem.picture_labels.cpu().unique(return_inverse=True)
        counts = torch.tensor(self.clients.class_counts())
        self._class_count = len(counts)
        # The head need not learn which classes are rare, so the set serves all alike (Menon et al., 2021).
        self.log_prior = counts[self.classes].clamp(min=1).log().to(device)
        self.one_hot = F.one_hot(places).float().to(device)
        self.shares = (self.log_prior.softmax(0) / self.one_hot.sum(0))[places.to(device)]
        """How much of the data each picture stands for."""
        self.log_scale = torch.tensor(FIRST_LOG_SCALE, device=device, requires_grad=True)
        self.label_logits = (FIRST_LABEL_LOGIT * self.one_hot).requires_grad_()
        self._optimizer = torch.optim.Adam([self.log_scale, self.label_logits], OWN_RATE)
        self._measured: deque[Target] = deque()
        self._asked = 0
        self.colours: Tensor | None = None

    def see(self, pictures: Tensor) -> None:
        self._pictures = pictures
        if self.colours is None:
            self.colours = colour_spread(pictures)

    def measure(self, seed: Seed, position: float) -> Target:
        if not self._measured:
            count = min(HEADS_AT_ONCE, max(self.problem.settings.fitting.iterations - self._asked, 1))
            self._asked += count
            seeds, pictures = [seed.at(k) for k in range(count)], self._pictures
            augmentation = self.problem.augmentation
            networks = [self.problem.networks.draw(one.at("network"), position) for one in seeds]
            draws = [augmentation.draw(len(pictures), one.at("augmentation").generator()) for one in seeds]
            with torch.no_grad():
                features = map(self.embed, networks, (draw.apply(pictures) for draw in draws))
                heads = Heads(networks, torch.stack([self.head(own) for own in features]), self.classes)
            statistics = self.clients.head_statistics(heads, self.problem.settings.fitting.batch_real, seed)
            self._measured.extend(map(HeadStatistics, [self] * count, networks, draws, statistics))
        return self._measured.popleft()

    def embed(self, network: Network, pictures: Tensor) -> Tensor:
        with self.problem.compute.autocast():
            return network.embed(pictures, fused=True).float()

    def head(self, features: Tensor) -> Tensor:
        """A row for each feature, then the biases."""
        centre = features.mean(0, keepdim=True)
        weight = self.log_scale.exp() * ridge_regression(
            features - centre, self._targets - 1 / len(self.classes)
        )
        return torch.cat([weight, self.log_prior - centre @ weight])

    def after_step(self) -> None:
        self._optimizer.step()
        self._optimizer.zero_grad()

    @property
    def soft_labels(self) -> Tensor | None:
        if not self.problem.settings.synthesis.learn_labels:
            return None
        columns = F.one_hot(self.classes, self._class_count).to(self.one_hot)
        return self._targets.detach() @ columns

    @property
    def _targets(self) -> Tensor:
        return self.label_logits.softmax(1) if self.problem.settings.synthesis.learn_labels else self.one_hot


@dataclass(frozen=True)
class HeadStatistics:
    """The loss to first order in the head. Its value means nothing, but its gradient is the loss's."""

    objective: Ridge
    network: Network
    draw: Draw
    statistics: Tensor

    @property
    def terms(self) -> list[int]:
        return [len(self.objective.one_hot)]

    def score(self, pictures: Tensor, rows: slice) -> Tensor:
        colours, pictures = self.objective.colours, pictures.clone()
        pictures.register_hook(lambda gradient: torch.einsum("ij,njhw->nihw", colours, gradient))
        features = self.objective.embed(self.network, self.draw.apply(pictures))
        gradient, moments = self.statistics[:, :-2], self.statistics[:-1, -2:]
        mean, square = (moments / self.statistics[-1, -1].clamp(min=1e-6)).unbind(1)
        spread = moment_distance(features, self.objective.shares, mean, (square - mean.square()).clamp(min=0))
        measured = self.statistics[-1, -1].sign()  # nobody may have had enough examples
        return (self.objective.head(features) * gradient).sum() + MOMENTS_WEIGHT * measured * spread


def moment_distance(features: Tensor, shares: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    """The squared Wasserstein distance of two diagonal Gaussians, over the real one's total variance."""
    total = variance.sum() + 1e-12
    floor = 1e-4 * total / len(mean)  # a dead feature's deviation has no gradient
    own = shares @ (features - (centre := shares @ features)).square()
    errors = (centre - mean).square() + ((own + floor).sqrt() - (variance + floor).sqrt()).square()
    return errors.sum() / total


def ridge_regression(features: Tensor, targets: Tensor, ridge: float = RIDGE) -> Tensor:
    """It solves for the pictures or for the features, whichever are fewer."""
    count, width = features.shape
    gram = features @ features.T if count <= width else features.T @ features
    damping = ridge * gram.diagonal().sum() / count + 1e-8  # blank images have no features
    damped = gram + damping * torch.eye(len(gram), device=gram.device)
    # Unlike `solve`, this does not wait for a GPU to say that the matrix is regular.
    solution = torch.linalg.solve_ex(damped, targets if count <= width else features.T @ targets).result
    return features.T @ solution if count <= width else solution


def colour_spread(pictures: Tensor) -> Tensor:
    """The square root of the covariance of the pictures' colours, at most 1 along any axis.

    Gradients are multiplied by it, so images move only to colours that the data has. Otherwise they gain
    rainbow noise, from which a network learns what no photo shows.
    """
    channels = pictures.shape[1]
    covariance = torch.cov(pictures.cpu().transpose(0, 1).flatten(1)).view(channels, channels)
    variances, axes = torch.linalg.eigh(covariance + 1e-8 * torch.eye(channels))
    return (axes * (variances.clamp(min=0) / variances.max()).sqrt() @ axes.T).to(pictures.device)
