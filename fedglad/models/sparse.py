"""Makes the convolutions of any forward pass backpropagate through only some of their channels."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Generator, Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from fedglad.core.devices import send
from fedglad.models.sliced import Convolution, SlicedConvolution, TorchConvolution

_PLAIN = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_TRANSPOSED = ("input", "weight", "bias", "stride", "padding", "output_padding", "groups", "dilation")
_GENERAL = (*_PLAIN[:-1], "transposed", "output_padding", "groups")
_ARGUMENTS: dict[object, tuple[str, ...]] = {
    F.conv1d: _PLAIN,
    F.conv2d: _PLAIN,
    F.conv3d: _PLAIN,
    F.conv_transpose1d: _TRANSPOSED,
    F.conv_transpose2d: _TRANSPOSED,
    F.conv_transpose3d: _TRANSPOSED,
    torch.convolution: _GENERAL,
}

LEAST_SAVING = 900
"""Multiplications for each output value. Choosing and gathering channels costs about as much as this many."""

_open: ContextVar["SparsePass | None"] = ContextVar("sparse pass", default=None)


@dataclass(frozen=True)
class Backward:
    """How one step backpropagates. `Backward()` is the ordinary, dense way."""

    keep: float = 1.0
    seed: int | None = None
    """It draws the channels, alike in every pass. Without one, those with the largest gradient are kept."""
    weights_only: bool = False

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Surrounds a forward pass, in this thread. Where several are open, the innermost holds."""
        mode = SparsePass(self) if self.keep < 1 else None
        token = _open.set(mode)
        try:
            if mode is None:
                yield
            else:
                with mode:
                    yield
        finally:
            _open.reset(token)

    def count(self, channels: int) -> int:
        return max(math.floor(self.keep * channels + 1e-9), 1)  # 0.29 × 100 is 28.999…


def pays(keep: float, weight: Tensor) -> bool:
    """Whether a convolution with these filters is worth slicing. Narrow and fixed ones stay dense."""
    trained = weight.requires_grad and weight.ndim > 2
    return trained and keep < 1 and (1 - keep) * math.prod(weight.shape[1:]) >= LEAST_SAVING


def sparse_pass() -> "SparsePass | None":
    """The one being recorded. Code that convolves without PyTorch must ask, and go through it."""
    return _open.get()


class SparsePass(TorchFunctionMode):
    """Takes over each wide convolution whose filters are trained. Fixed ones, such as blurs, stay exact."""

    def __init__(self, backward: Backward) -> None:
        super().__init__()
        self._backward = backward
        self._draws = None if backward.seed is None else Generator().manual_seed(backward.seed)
        self.drawn: dict[Tensor, Tensor] = {}
        """The random channels of each weight so far."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        names = _ARGUMENTS.get(func)
        if names and torch.is_grad_enabled() and sparse_pass() is self:
            given: dict[str, Any] = {"transposed": names is _TRANSPOSED}
            given |= dict(zip(names, args, strict=False)) | kwargs
            if self.slices(given["weight"]):
                return self._call(**given)
        return func(*args, **kwargs)

    def slices(self, weight: Tensor) -> bool:
        return pays(self._backward.keep, weight)

    def _call(self, input: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any) -> Tensor:
        if input.ndim == weight.ndim - 1:
            return self._call(input[None], weight, bias, **options)[0]
        input, convolution = _resolve(input, weight.shape[2:], **options)
        return self.convolve(convolution, input, weight, bias, _autocast)

    def convolve(
        self,
        convolution: Convolution,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        cast: Callable[[Tensor], Tensor],
    ) -> Tensor:
        """Operands are `cast` here, where autograd sees it, so that both passes run in one type."""
        channels = weight.shape[1] * convolution.groups if convolution.transposed else len(weight)
        count = self._backward.count(channels)
        if self._draws is not None and weight not in self.drawn:
            chosen = torch.randperm(channels, generator=self._draws)[:count].sort().values
            self.drawn[weight] = send(chosen, weight.device)
        operands = [None if operand is None else cast(operand) for operand in (x, weight, bias)]
        return SlicedConvolution.apply(
            *operands, convolution, self.drawn.get(weight, count), self._backward.weights_only
        )


def _resolve(
    x: Tensor,
    kernel: Sequence[int],
    transposed: bool,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    output_padding: Any = 0,
    groups: int = 1,
) -> tuple[Tensor, TorchConvolution]:
    """A call's options as numbers for each axis. Uneven "same" padding is added to `x`, as PyTorch does."""

    def per_axis(value: int | Sequence[int]) -> list[int]:
        values = list(value) if isinstance(value, Sequence) else [value]
        return values * len(kernel) if len(values) == 1 else values

    dilation = per_axis(dilation)
    if padding == "same":
        totals = [spacing * (size - 1) for spacing, size in zip(dilation, kernel, strict=True)]
        padding = [total // 2 for total in totals]
        if any(total % 2 for total in totals):
            x = F.pad(x, [side for total in reversed(totals) for side in (0, total % 2)])
    padding = per_axis(0 if padding == "valid" else padding)
    return x, TorchConvolution(
        per_axis(stride), padding, dilation, transposed, per_axis(output_padding), groups
    )


def _autocast(operand: Tensor) -> Tensor:
    device = operand.device.type
    if operand.dtype == torch.float64 or not torch.is_autocast_enabled(device):
        return operand
    return operand.to(torch.get_autocast_dtype(device))
