"""A method is a client half and a server half, joined by requests and uploads."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from fedglad.config.distill import DistillSettings
from fedglad.core.meter import Meter
from fedglad.core.records import Forms, Record, Tensors
from fedglad.core.seeds import Seed
from fedglad.distillation.client_data import ClientData
from fedglad.distillation.private_source import training_demands
from fedglad.distillation.source import Source
from fedglad.federation.context import Context
from fedglad.federation.messages import Exchange, Request, Upload
from fedglad.federation.state import ServerState
from fedglad.federation.workload import Probe, Workload
from fedglad.models.names import ModelSpec
from fedglad.models.network import Network
from fedglad.privacy.accounting import Demand
from fedglad.training.examples import Examples, ImageSet
from fedglad.training.stacked import Stacker, Training
from fedglad.training.trainer import Penalty, train

LAST_STEP = "last step"
"""The part of the server's `extra` that --server-momentum keeps."""


@dataclass(frozen=True)
class Turn:
    """One client's part in one exchange."""

    request: Request
    client: int
    data: ClientData
    state: Record
    """What this client kept from its last turn."""
    seed: Seed
    meter: Meter


@dataclass(frozen=True)
class Round:
    """The server's view of one round."""

    number: int
    """Counted from 1."""
    ask: Callable[[Exchange, Record, Meter], list[Upload]]
    """Send a request to this round's clients. Their uploads come back in client order."""
    seed: Seed
    meter: Meter
    validation: Examples | None = None
    """The server's own validation data, if it has any."""
    tell: Callable[[int, str], None] = lambda client, text: None
    """Tell the user something about a client. The text follows its name."""


class Method(ABC):
    distils: ClassVar[bool] = False
    """Whether the method makes synthetic images."""
    clients_distil: ClassVar[bool] = False
    """Whether it is the clients who make them."""
    trains_locally: ClassVar[bool] = True
    sends_sums: ClassVar[bool] = False
    """Whether a client's one upload is sums of fixed features, which a file can carry."""
    validates_fit = False
    """Whether a finished set comes with the validation scores of its fit."""
    ignores: ClassVar[frozenset[str]] = frozenset()
    """Settings, or whole sections, that have no effect on it, beyond what follows from the above."""
    why_not_private: ClassVar[str] = ""
    """If it sends something that no mechanism covers, the reason to refuse --epsilon."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.settings = context.settings
        self._stacker = Stacker({}, context.compute)

    @classmethod
    def check(cls, settings: DistillSettings) -> None:
        """Raise InputError for settings that the method cannot follow."""
        rounds = max(settings.federation.rounds, settings.federation.planned_rounds)
        settings.sparse.check_sparse_epochs(
            {
                "clients": rounds * settings.training.local_epochs * cls.trains_locally,
                "server": rounds * settings.training.server_epochs * cls.distils,
                "evaluation": settings.evaluation.evaluation_epochs if cls.distils else 0,
            }
        )

    @property
    def specs(self) -> list[ModelSpec]:
        """The models that the server trains. The first is the global model."""
        return [self.context.model]

    @property
    def most_images(self) -> int:
        """In one upload."""
        return 0

    def demands(self, client: int) -> dict[str, Demand]:
        """All that a private client may release in the run, by ledger name. This much is training."""
        trainings = self.settings.federation.rounds * self.trains_locally
        return training_demands(self.settings, trainings, self.context.client_sizes[client])

    def outlook(self) -> str:
        """Whether a private run can give a useful set. It is judged from public facts alone."""
        return ""

    def fraction(self, number: int) -> float:
        """Of the clients that a round asks."""
        return self.settings.federation.frac

    def images_in(self, number: int, class_counts: np.ndarray) -> float:
        """How many a round is expected to fit, if the clients hold so many examples of each class."""
        return 0

    def workload(self, probe: Probe) -> Workload:
        """For the estimate that precedes a run. This much is local training; a method adds its own work."""
        context, settings, sizes = self.context, self.settings, self.context.client_sizes
        if not self.trains_locally:
            return Workload()
        recipe, private = context.local_recipe(1), settings.privacy.epsilon is not None
        lot = recipe.batch_size  # a private epoch is a whole number of lots
        examples = sum(math.ceil(size / lot) * min(lot, size) if private else size for size in sizes)
        turns = settings.federation.frac * settings.federation.rounds
        seconds = turns * recipe.epochs * examples * probe.training(context.model, recipe, private)
        weights = len(sizes) * Record({"weights": self.start().weights}).nbytes
        return Workload({"local training": seconds}, upload_bytes=turns * weights, memory_bytes=weights)

    def start(self) -> ServerState:
        network = self.context.fresh_network(self.context.seed.at("global model"))
        return ServerState({self.context.model.label: network.state_dict()})

    @abstractmethod
    def client(self, turn: Turn) -> tuple[Record, Record]:
        """The client's upload, and the state that it keeps."""

    @abstractmethod
    def server(self, state: ServerState, this: Round) -> ServerState:
        """Hold the round's exchanges, and return the new state. The old one is left as it was."""

    def upload_forms(self, request: Request) -> dict[str, Forms]:
        """The tensors that an upload must hold, by part, besides weights and a synthetic set."""
        return {}

    def train_locally(self, turn: Turn, meter: Meter, penalty: Penalty | None = None) -> Network:
        request, seed = turn.request, turn.seed.at("train")
        if not penalty and (network := self._stacker.take((id(request), id(turn.data), seed), meter)):
            return network
        network = self.context.network(request.content.parts["weights"])
        if (recipe := self.context.local_recipe(request.round)).epochs:
            shift = self._logit_shift(turn.data).to(self.context.compute.device)
            with network.classifier.register_forward_hook(lambda layer, inputs, logits: logits + shift):
                turn.data.train(network, recipe, seed, penalty, meter)
        return network

    def expect(self, request: Request, sources: Mapping[int, Source]) -> None:
        """Hear that these clients take their turns here, in order, so that they can train as stacks."""
        context, recipe = self.context, self.context.local_recipe(request.round)
        trainings = dict[Hashable, Training]()
        for client, data in sources.items() if recipe.epochs and "weights" in request.content.parts else ():
            seed = context.client_seed(request.round, client).at("train")
            build = partial(context.network, request.content.parts["weights"])
            training = Training(
                "global", build, data.examples, recipe, seed, partial(self._logit_shift, data)
            )
            trainings[id(request), id(data), seed] = training
        self._stacker = Stacker(trainings, context.compute)

    def _logit_shift(self, data: ClientData) -> Tensor:
        """The log of a client's class counts (logit adjustment; Menon et al., 2021).

        The network then has no reason to learn which classes are rare here, or to forget absent ones.
        """
        if not (strength := self.settings.training.prior_shift):
            return torch.zeros(self.context.classes)
        shift = strength * torch.tensor(data.class_counts()).log1p()
        return shift - shift.max()

    def with_weights(self, state: ServerState, weights: Tensors) -> ServerState:
        return replace(state, models=state.models | {self.context.model.label: weights})

    def step_to(self, state: ServerState, weights: Tensors) -> ServerState:
        """Move to the clients' average and, with --server-momentum, beyond it (Hsu et al., 2019)."""
        if not (momentum := self.settings.federation.server_momentum):
            return self.with_weights(state, weights)
        names = [name for name, _ in self.context.network(weights).named_parameters()]
        if last := state.extra.parts.get(LAST_STEP):
            weights = weights | {name: weights[name] + momentum * last[name] for name in names}
        step = Record({LAST_STEP: {name: weights[name] - state.weights[name] for name in names}})
        return replace(self.with_weights(state, weights), extra=state.extra | step)

    def training_images(self, state: ServerState) -> ImageSet | None:
        """What the server trains on: the clients' images, if they send any."""
        return state.uploaded or state.images

    def train_on_pool(
        self, state: ServerState, this: Round, meter: Meter, penalty: Penalty | None = None
    ) -> ServerState:
        if (images := self.training_images(state)) is None:
            return state
        network, compute = self.context.network(state.weights), self.context.compute
        recipe, seed = self.context.server_recipe(this.number), this.seed.at("refine")
        train(network, images, recipe, seed, compute, rate_flag="--lr-server", penalty=penalty, meter=meter)
        return self.with_weights(state, network.state_dict())
