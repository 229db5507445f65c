"""Builds a network whose initial weights come from a given random stream."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fedglad.models.names import MODELS, ModelSpec
from fedglad.models.network import Network, Shape


def build_model(spec: ModelSpec, shape: Shape, classes: int, generator: torch.Generator) -> Network:
    """A new network on the CPU, with PyTorch's default initialisation drawn from `generator` alone."""
    architecture = MODELS.load(spec.name)
    with _DrawFrom(generator):
        return architecture(spec, shape, classes)


class _DrawFrom(TorchFunctionMode):
    """Hands a generator to the `nn.init` calls that layers make, in this thread only."""

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self.generator = generator

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if "generator" in kwargs:
            kwargs = kwargs | {"generator": self.generator}
        return func(*args, **kwargs)
