"""Parts of a task's state, in the form in which checkpoints and results hold them."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from fedglad.core.files import atomic_path
from fedglad.core.records import Record

FORMAT = 1
"""Of the files that `save_weights` writes."""


class RunningMeans:
    """Means of named figures between two measurements. Adding one does not wait for the device."""

    def __init__(self) -> None:
        self._totals: dict[str, tuple[Tensor | float, int]] = {}

    def add(self, **figures: Tensor | float) -> None:
        for name, figure in figures.items():
            total, count = self._totals.get(name, (0.0, 0))
            self._totals[name] = total + figure, count + 1

    def take(self) -> dict[str, float]:
        """The means since the last call, to the digits of a float32."""
        totals, self._totals = self._totals, {}
        return {name: float(f"{float(total) / count:.7g}") for name, (total, count) in sorted(totals.items())}

    def state(self) -> Record:
        return Record(values={"means": {name: [float(x), n] for name, (x, n) in self._totals.items()}})

    def restore(self, record: Record) -> None:
        self._totals = {name: (total, count) for name, (total, count) in record.values["means"].items()}


def optimizer_state(optimizer: torch.optim.Optimizer, name: str) -> Record:
    return Record(
        {
            f"{name}/{index}": {key: x for key, x in tensors.items() if isinstance(x, Tensor)}
            for index, tensors in optimizer.state_dict()["state"].items()
        }
    )


def restore_optimizer(optimizer: torch.optim.Optimizer, record: Record, name: str) -> None:
    moments = {
        int(part.removeprefix(f"{name}/")): {key: x.clone() for key, x in tensors.items()}
        for part, tensors in record.parts.items()
        if part.startswith(f"{name}/")
    }
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for index, tensors in moments.items():  # a fused step trusts these shapes, and would write past them
        if any(x.shape != (() if key == "step" else parameters[index].shape) for key, x in tensors.items()):
            raise ValueError(f"{name}/{index} is of another network")
    if len({frozenset(tensors) for tensors in moments.values()}) > 1:
        raise ValueError(f"{name} is incomplete")
    if isinstance(optimizer, torch.optim.SGD) and moments:  # a fused step wants all of these, or none
        zeros = {index: {"momentum_buffer": torch.zeros_like(x)} for index, x in enumerate(parameters)}
        moments = zeros | moments
    optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})


def save_weights(network: nn.Module, path: Path, description: dict[str, Any]) -> None:
    """Under the network's own keys, so that `load_state_dict` takes the file as it is."""
    weights = {
        name: x.cpu().clone(memory_format=torch.contiguous_format) for name, x in network.state_dict().items()
    }
    metadata = {"fedglad": json.dumps({"format": FORMAT} | description)}
    with atomic_path(path) as scratch:
        scratch.write_bytes(safetensors.torch.save(weights, metadata))
