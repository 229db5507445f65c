"""FedAF (Wang et al., 2024): FedDM, with all clients' class-mean logits guiding both sides."""

from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from fedglad.core.devices import send
from fedglad.core.records import Forms, Record
from fedglad.distillation.allocation import per_class
from fedglad.distillation.objectives.base import Problem
from fedglad.distillation.objectives.means import averaging_matrix
from fedglad.distillation.split_backward import Target
from fedglad.federation.messages import Exchange, Request, Upload
from fedglad.federation.methods.base import Round, Turn
from fedglad.federation.methods.distilling import DistillingMethod
from fedglad.federation.methods.feddm import DISTIL
from fedglad.federation.state import ServerState
from fedglad.models.network import Network
from fedglad.training.examples import take

MEASURE = Exchange("measure", frozenset({"targets"}))
TEMPERATURE = 2.0
DIRECTIONS = 64
LOGIT_WEIGHT, LABEL_WEIGHT = 0.001, 0.01
"""Of the clients' term on mean logits, and of the server's on soft labels."""


class FedAF(DistillingMethod):
    trains_locally = False
    why_not_private = "FedAF's class-mean logits have no share of it. Use --method feddm"

    def client(self, turn: Turn) -> tuple[Record, Record]:
        parts = turn.request.content.parts
        network = self.context.network(parts["weights"]).requires_grad_(False)
        if turn.request.exchange == MEASURE:
            return self._class_means(turn, network), turn.state

        directions = torch.randn(
            self.context.classes, DIRECTIONS, generator=turn.seed.at("slices").generator()
        )
        directions = F.normalize(directions, dim=0).to(self.context.compute.device)
        amend = partial(_WithLogits, network, parts["targets"]["logits"], directions)
        return self.distil_locally(turn, turn.meter, amend=amend)

    def server(self, state: ServerState, this: Round) -> ServerState:
        measuring, distilling, training = this.meter.split([1, 20, 2])
        measured = this.ask(MEASURE, Record({"weights": state.weights}), measuring)
        logits, soft_labels = (_pooled_means(measured, name) for name in ("logits", "soft_labels"))
        uploads = this.ask(DISTIL, self.request(state) | Record({"targets": {"logits": logits}}), distilling)

        def agreement(network: Network, logits: Tensor, labels: Tensor) -> Tensor:
            return LABEL_WEIGHT * label_divergence(logits, labels, soft_labels)

        state = self.pool_uploads(state, uploads, this)
        return self.train_on_pool(state, this, training, agreement)

    def upload_forms(self, request: Request) -> dict[str, Forms]:
        if request.exchange != MEASURE:
            return {}
        row = (self.context.classes,)
        shapes = {"logits": row * 2, "soft_labels": row * 2, "counts": row}
        return {"targets": {name: (torch.float32, shape) for name, shape in shapes.items()}}

    def _class_means(self, turn: Turn, network: Network) -> Record:
        """A row for every class. Those of which this client has too few examples are zero, and count zero."""
        classes, counts = self.context.classes, turn.data.class_totals().counts
        held = list(per_class(counts, 1))
        logits = torch.zeros(classes, classes, device=self.context.compute.device)
        if held:
            cells = turn.data.classes(held)
            logits[held] = turn.data.means(
                cells, lambda images, _: network(images, fused=True), None, turn.seed
            )
        weights = logits.new_tensor([count * (label in held) for label, count in enumerate(counts)])
        soft_labels = (logits / TEMPERATURE).softmax(1)
        return Record({"targets": {"logits": logits, "soft_labels": soft_labels, "counts": weights}})


def _pooled_means(uploads: list[Upload], name: str) -> Tensor:
    counts = torch.stack([upload.content.parts["targets"]["counts"] for upload in uploads])[:, :, None]
    means = torch.stack([upload.content.parts["targets"][name] for upload in uploads])
    return (counts * means).sum(0) / counts.sum(0).clamp(min=1)


def sliced_wasserstein(a: Tensor, b: Tensor, directions: Tensor) -> Tensor:
    """The squared distance between two equally large clouds of points, averaged over unit `directions`."""
    return ((a @ directions).sort(dim=0).values - (b @ directions).sort(dim=0).values).square().mean()


def label_divergence(logits: Tensor, labels: Tensor, soft_labels: Tensor) -> Tensor:
    """Symmetric KL of the batch's softened class-mean logits and the clients' labels, per class."""
    membership = F.one_hot(labels, len(soft_labels)).T.to(logits.dtype)
    counts = membership.sum(1)
    own = (membership @ logits / counts.clamp(min=1)[:, None] / TEMPERATURE).log_softmax(1)
    divergence = ((own.exp() - soft_labels) * (own - soft_labels.clamp(min=1e-8).log())).sum(1) / 2
    known = (counts > 0) & (soft_labels.sum(1) > 0)
    return (divergence * known).sum() / known.sum().clamp(min=1)


@dataclass(frozen=True)
class _WithLogits:
    """A target, plus the distance of the set's class-mean logits from those of all clients' real images."""

    network: Network
    logits: Tensor
    directions: Tensor
    problem: Problem
    target: Target

    @property
    def terms(self) -> list[int]:
        return [sum(self.target.terms)]

    def score(self, pictures: Tensor, rows: slice) -> Tensor:
        pairing = self.problem.by_class
        with self.problem.compute.autocast():
            logits = self.network(pictures, fused=True).float()
        means = send(averaging_matrix(pairing.owners), logits.device) @ logits
        real = take(self.logits, torch.tensor(pairing.cells.labels))
        distance = sliced_wasserstein(means, real, self.directions)
        return self.target.score(pictures, rows) + LOGIT_WEIGHT * distance
