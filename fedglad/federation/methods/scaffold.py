"""SCAFFOLD (Karimireddy et al., 2020): control variates take each client's drift out of its gradients."""

from dataclasses import replace

import torch
from torch import Tensor

from fedglad.core.records import Forms, Record, forms
from fedglad.federation.averaging import average
from fedglad.federation.messages import Exchange, Request
from fedglad.federation.methods.base import Method, Round, Turn
from fedglad.federation.methods.fednova import effective_steps
from fedglad.federation.state import ServerState
from fedglad.models.network import Network

CONTROL = "control"
TRAIN = Exchange("train", frozenset({"weights", CONTROL}))


class Scaffold(Method):
    """The paper's option II. Steps are counted with their momentum, and clients are weighed by size."""

    def client(self, turn: Turn) -> tuple[Record, Record]:
        received, common = (turn.request.content.parts[part] for part in ("weights", CONTROL))
        own = turn.state.to(self.context.compute.device).parts.get(CONTROL)
        own = own or {name: torch.zeros_like(x) for name, x in common.items()}
        correction = {name: common[name] - own[name] for name in common}

        def corrected(network: Network, logits: Tensor, targets: Tensor) -> Tensor:
            return torch.stack([(x * correction[name]).sum() for name, x in network.named_parameters()]).sum()

        weights = self.train_locally(turn, turn.meter, corrected).state_dict()
        recipe = self.context.local_recipe(turn.request.round)
        length = recipe.lr * effective_steps(recipe, len(turn.data)) or 1
        change = {name: (received[name] - weights[name]) / length - common[name] for name in common}
        kept = {name: own[name] + change[name] for name in own}
        return Record({"weights": weights, CONTROL: change}), Record({CONTROL: kept})

    def server(self, state: ServerState, this: Round) -> ServerState:
        parameters = self.context.network(state.weights).named_parameters()
        common = state.extra.parts.get(CONTROL) or {name: torch.zeros_like(x) for name, x in parameters}
        uploads = this.ask(TRAIN, Record({"weights": state.weights, CONTROL: common}), this.meter)
        share = sum(upload.examples for upload in uploads) / sum(self.context.client_sizes)
        moved = {name: common[name] + share * x for name, x in average(uploads, CONTROL).items()}
        state = replace(state, extra=state.extra | Record({CONTROL: moved}))
        return self.step_to(state, average(uploads, "weights"))

    def upload_forms(self, request: Request) -> dict[str, Forms]:
        return {CONTROL: forms(request.content.parts[CONTROL])}
