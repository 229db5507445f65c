"""Modes that make code which draws from PyTorch's global stream draw from ours, in this thread only."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Generator, Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

_DRAWS = {torch.rand, torch.randn, torch.randint, torch.randperm, torch.normal, torch.bernoulli}
_DRAWS |= {Tensor.uniform_, Tensor.normal_, Tensor.bernoulli_}


class DrawFrom(TorchFunctionMode):
    """Hands a generator to the draws that initialise layers."""

    def __init__(self, generator: Generator) -> None:
        super().__init__()
        self.generator = generator

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if "generator" in kwargs or func in _DRAWS:
            kwargs = kwargs | {"generator": self.generator}
        return func(*args, **kwargs)


class DropFrom(TorchFunctionMode):
    """Feeds dropout and stochastic depth from a generator. Without one, nothing is dropped."""

    def __init__(self, generator: Generator | None) -> None:
        super().__init__()
        self.generator = generator

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in (F.dropout, F.dropout2d) and kwargs["training"] and 0 < kwargs["p"] < 1:
            x, keep = args[0], 1 - kwargs["p"]
            mask = x.new_empty(x.shape if func is F.dropout else (*x.shape[:2], 1, 1))
            return x * (self._fill(mask, keep) / keep)
        if func is Tensor.bernoulli_ and len(args) == 2:
            return self._fill(*args)
        return func(*args, **kwargs)

    def _fill(self, mask: Tensor, keep: float) -> Tensor:
        return mask.fill_(keep) if self.generator is None else mask.bernoulli_(keep, generator=self.generator)


def on_device(generator: Generator, device: torch.device) -> Generator:
    """A stream that follows from `generator` and draws where the masks are needed."""
    if generator.device.type == device.type:
        return generator
    return Generator(device).manual_seed(int(torch.randint(2**62, (), generator=generator)))
