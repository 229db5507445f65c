"""A convolution whose backward pass is that of a narrower one, made of some of its output channels."""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor


class Convolution(Protocol):
    """A way to convolve, with any number of filters."""

    @property
    def transposed(self) -> bool: ...

    @property
    def groups(self) -> int: ...

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor: ...

    def backward(
        self, grad: Tensor, x: Tensor, weight: Tensor, for_input: bool, for_weight: bool
    ) -> tuple[Any, Any]:
        """The gradients of `x` and `weight`, each None unless it is asked for."""


class TorchConvolution(NamedTuple):
    """The options of `torch.convolution`, in its order."""

    stride: list[int]
    padding: list[int]
    dilation: list[int]
    transposed: bool
    output_padding: list[int]
    groups: int

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return torch.convolution(x, weight, bias, *self)

    def backward(
        self, grad: Tensor, x: Tensor, weight: Tensor, for_input: bool, for_weight: bool
    ) -> tuple[Any, Any]:
        return torch.ops.aten.convolution_backward(
            grad, x, weight, None, *self, [for_input, for_weight, False]
        )[:2]


class SlicedConvolution(torch.autograd.Function):
    """`kept` is the channels in ascending order, or how many of those with the largest gradient to take."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        convolution: Convolution,
        kept: Tensor | int,
        weights_only: bool,
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.convolution, ctx.kept, ctx.weights_only = convolution, kept, weights_only
        return convolution.forward(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("A sparse convolution has no second derivative. Record this pass densely.")
        x, weight = ctx.saved_tensors
        for_input, _, for_bias = ctx.needs_input_grad[:3]
        kept = _top_channels(grad, ctx.kept) if isinstance(ctx.kept, int) else ctx.kept
        sliced = select(grad, kept)
        narrow = _narrow_backward if ctx.convolution.groups == 1 else _grouped_backward
        x_grad, weight_grad = narrow(
            sliced, x, weight, kept, ctx.convolution, for_input and not ctx.weights_only
        )
        if for_input and ctx.weights_only:
            x_grad, _ = ctx.convolution.backward(grad, x, weight, True, False)
        bias_grad = None
        if for_bias:
            bias_grad = grad.new_zeros(grad.shape[1]).index_add_(0, kept, sliced.sum(_other_axes(grad)))
        return x_grad, weight_grad, bias_grad, None, None, None


def _top_channels(grad: Tensor, count: int) -> Tensor:
    scores = grad.abs().sum(_other_axes(grad), dtype=torch.promote_types(grad.dtype, torch.float32))
    return scores.topk(count, sorted=False).indices.sort().values


def _narrow_backward(
    sliced: Tensor, x: Tensor, weight: Tensor, kept: Tensor, convolution: Convolution, for_input: bool
) -> tuple[Tensor | None, Tensor]:
    axis = int(convolution.transposed)
    x_grad, filters_grad = convolution.backward(sliced, x, weight.index_select(axis, kept), for_input, True)
    return x_grad, torch.zeros_like(weight).index_add_(axis, kept, filters_grad)


def _grouped_backward(
    sliced: Tensor, x: Tensor, weight: Tensor, kept: Tensor, convolution: TorchConvolution, for_input: bool
) -> tuple[Tensor | None, Tensor]:
    """Groups that keep nothing are left out. The others must be equal, so zeros fill them to the widest."""

    def outputs_first(filters: Tensor, groups: int) -> Tensor:  # and back again
        if not convolution.transposed:
            return filters
        return filters.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)

    filters = outputs_first(weight, convolution.groups)
    outputs, inputs = len(filters) // convolution.groups, filters.shape[1]
    active, group, sizes = (kept // outputs).unique_consecutive(return_inverse=True, return_counts=True)
    groups, width = len(active), int(sizes.max())
    slots = group * width + torch.arange(len(kept), device=x.device) - (sizes.cumsum(0) - sizes)[group]
    sources = (active[:, None] * inputs + torch.arange(inputs, device=x.device)).flatten()

    narrow = outputs_first(spread(filters[kept], 0, slots, groups * width), groups)
    seen = x if groups == convolution.groups else select(x, sources)
    if groups == 1:  # oneDNN can crash on an ungrouped, strided 1×1 of few inputs, last in memory
        seen, narrow = (one.clone(memory_format=torch.contiguous_format) for one in (seen, narrow))
    x_grad, narrow_grad = convolution._replace(groups=groups).backward(
        spread(sliced, 1, slots, groups * width),
        seen,
        narrow,
        for_input,
        True,
    )
    filters_grad = spread(outputs_first(narrow_grad, groups)[slots], 0, kept, len(filters))
    return (
        spread(x_grad, 1, sources, x.shape[1]) if for_input else None,
        outputs_first(filters_grad, convolution.groups),
    )


def select(x: Tensor, channels: Tensor) -> Tensor:
    """Some channels, laid out in memory as `x` is."""
    if x.stride(1) == 1:
        rows = x.movedim(1, -1)
        return rows.gather(-1, channels.expand(*rows.shape[:-1], -1)).movedim(-1, 1)
    return x.index_select(1, channels)


def spread(x: Tensor, axis: int, places: Tensor, size: int) -> Tensor:
    """`x` at these ascending places along an axis of `size`, with zeros between."""
    if len(places) == size:
        return x
    return x.new_zeros(*x.shape[:axis], size, *x.shape[axis + 1 :]).index_add_(axis, places, x)


def _other_axes(x: Tensor) -> list[int]:
    return [0, *range(2, x.ndim)]
