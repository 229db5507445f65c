"""FedProx (Li et al., 2020): FedAvg, with (μ/2)·‖θ − θ_global‖² added to each client's loss."""

import torch
from torch import Tensor

from fedglad.core.records import Record
from fedglad.federation.methods.base import Turn
from fedglad.federation.methods.fedavg import FedAvg
from fedglad.models.network import Network


class FedProx(FedAvg):
    def client(self, turn: Turn) -> tuple[Record, Record]:
        anchor = turn.request.content.parts["weights"]

        def proximal(network: Network, logits: Tensor, targets: Tensor) -> Tensor:
            squares = [(weight - anchor[name]).square().sum() for name, weight in network.named_parameters()]
            return self.settings.federation.mu / 2 * torch.stack(squares).sum()

        return Record({"weights": self.train_locally(turn, turn.meter, proximal).state_dict()}), Record()
