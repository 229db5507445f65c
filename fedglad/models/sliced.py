"""A convolution whose backward pass is that of a narrower one, made of some of its output channels."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


class Geometry(NamedTuple):
    """The options of `torch.convolution`, in its order."""

    stride: list[int]
    padding: list[int]
    dilation: list[int]
    transposed: bool
    output_padding: list[int]
    groups: int


class SlicedConvolution(torch.autograd.Function):
    """`kept` is the channels in ascending order, or how many of those with the largest gradient to take."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        geometry: Geometry,
        kept: Tensor | int,
        weights_only: bool,
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.geometry, ctx.kept, ctx.weights_only = geometry, kept, weights_only
        return torch.convolution(x, weight, bias, *geometry)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        for_input, _, for_bias = ctx.needs_input_grad[:3]
        kept = _top_channels(grad, ctx.kept) if isinstance(ctx.kept, int) else ctx.kept
        sliced = _select(grad, kept)
        narrow = _narrow_backward if ctx.geometry.groups == 1 else _grouped_backward
        x_grad, weight_grad = narrow(
            sliced, x, weight, kept, ctx.geometry, for_input and not ctx.weights_only
        )
        if for_input and ctx.weights_only:
            x_grad, _ = _backward(grad, x, weight, ctx.geometry, True, False)
        bias_grad = None
        if for_bias:
            bias_grad = grad.new_zeros(grad.shape[1]).index_copy_(0, kept, sliced.sum(_other_axes(grad)))
        return x_grad, weight_grad, bias_grad, None, None, None


def _top_channels(grad: Tensor, count: int) -> Tensor:
    scores = grad.abs().sum(_other_axes(grad), dtype=torch.promote_types(grad.dtype, torch.float32))
    return scores.topk(count, sorted=False).indices.sort().values


def _narrow_backward(
    sliced: Tensor, x: Tensor, weight: Tensor, kept: Tensor, geometry: Geometry, for_input: bool
) -> tuple[Tensor | None, Tensor]:
    axis = int(geometry.transposed)
    x_grad, filters_grad = _backward(sliced, x, weight.index_select(axis, kept), geometry, for_input, True)
    return x_grad, torch.zeros_like(weight).index_copy_(axis, kept, filters_grad)


def _grouped_backward(
    sliced: Tensor, x: Tensor, weight: Tensor, kept: Tensor, geometry: Geometry, for_input: bool
) -> tuple[Tensor | None, Tensor]:
    """Groups that keep nothing are left out. The others must be equal, so zeros fill them to the widest."""

    def outputs_first(filters: Tensor, groups: int) -> Tensor:  # and back again
        if not geometry.transposed:
            return filters
        return filters.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)

    filters = outputs_first(weight, geometry.groups)
    outputs, inputs = len(filters) // geometry.groups, filters.shape[1]
    active, group, sizes = (kept // outputs).unique_consecutive(return_inverse=True, return_counts=True)
    groups, width = len(active), int(sizes.max())
    slots = group * width + torch.arange(len(kept), device=x.device) - (sizes.cumsum(0) - sizes)[group]
    sources = (active[:, None] * inputs + torch.arange(inputs, device=x.device)).flatten()

    narrow = _spread(filters[kept], 0, slots, groups * width)
    x_grad, narrow_grad = _backward(
        _spread(sliced, 1, slots, groups * width),
        x if groups == geometry.groups else _select(x, sources),
        outputs_first(narrow, groups),
        geometry._replace(groups=groups),
        for_input,
        True,
    )
    filters_grad = _spread(outputs_first(narrow_grad, groups)[slots], 0, kept, len(filters))
    return (
        _spread(x_grad, 1, sources, x.shape[1]) if for_input else None,
        outputs_first(filters_grad, geometry.groups),
    )


def _backward(
    grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, for_input: bool, for_weight: bool
) -> tuple[Tensor, Tensor]:
    wanted = [for_input, for_weight, False]
    return torch.ops.aten.convolution_backward(grad, x, weight, None, *geometry, wanted)[:2]


def _select(x: Tensor, channels: Tensor) -> Tensor:
    """Some channels, laid out in memory as `x` is."""
    if x.stride(1) == 1:
        rows = x.movedim(1, -1)
        return rows.gather(-1, channels.expand(*rows.shape[:-1], -1)).movedim(-1, 1)
    return x.index_select(1, channels)


def _spread(x: Tensor, axis: int, places: Tensor, size: int) -> Tensor:
    """`x` at these ascending places along an axis of `size`, with zeros between."""
    if len(places) == size:
        return x
    return x.new_zeros(*x.shape[:axis], size, *x.shape[axis + 1 :]).index_copy_(axis, places, x)


def _other_axes(x: Tensor) -> list[int]:
    return [0, *range(2, x.ndim)]
