"""A method is a client half and a server half, joined by requests and uploads."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar

from fedglad.config.distill import DistillSettings
from fedglad.distillation.source import Source
from fedglad.federation.context import Context
from fedglad.federation.messages import Exchange, Record, Request, Tensors, Upload
from fedglad.federation.state import ServerState
from fedglad.meter import Meter
from fedglad.models.network import Network
from fedglad.seeds import Seed
from fedglad.training.trainer import Penalty, train


@dataclass(frozen=True)
class Turn:
    """One client's part in one exchange."""

    request: Request
    client: int
    data: Source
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


class Method(ABC):
    distils: ClassVar[bool] = False
    """Whether the method makes synthetic images."""
    trains_locally: ClassVar[bool] = True

    def __init__(self, context: Context) -> None:
        self.context = context
        self.settings = context.settings

    @classmethod
    def check(cls, settings: DistillSettings) -> None:
        """Raise InputError for settings that the method cannot follow."""

    def start(self) -> ServerState:
        network = self.context.fresh_network(self.context.seed.at("global model"))
        return ServerState({self.context.model.label: network.state_dict()})

    @abstractmethod
    def client(self, turn: Turn) -> tuple[Record, Record]:
        """The client's upload, and the state that it keeps."""

    @abstractmethod
    def server(self, state: ServerState, this: Round) -> ServerState:
        """Hold the round's exchanges, and return the new state. The old one is left as it was."""

    def train_locally(self, turn: Turn, meter: Meter, penalty: Penalty | None = None) -> Network:
        network = self.context.network(turn.request.content.parts["weights"])
        turn.data.train(network, self.context.local_recipe, turn.seed.at("train"), penalty, meter)
        return network

    def with_weights(self, state: ServerState, weights: Tensors) -> ServerState:
        return replace(state, models=state.models | {self.context.model.label: weights})

    def train_on_pool(
        self, state: ServerState, seed: Seed, meter: Meter, penalty: Penalty | None = None
    ) -> ServerState:
        if (images := state.images) is None:
            return state
        context, network = self.context, self.context.network(state.weights)
        recipe, seed = context.server_recipe, seed.at("refine")
        train(
            network,
            images,
            recipe,
            seed,
            context.compute,
            rate_flag="--lr-server",
            penalty=penalty,
            meter=meter,
        )
        return self.with_weights(state, network.state_dict())
