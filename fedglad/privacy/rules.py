"""A layer's per-example gradients, from its inputs and the gradients at its outputs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TypeGuard

import torch
from torch import Tensor, nn
from torch.nn.grad import conv2d_weight

from fedglad.models.sliced import select, spread


@dataclass(frozen=True)
class Dense:
    """One parameter's gradient for each example."""

    values: Tensor

    def norms(self) -> Tensor:
        return self.rows().norm(dim=1)

    def rows(self) -> Tensor:
        return self.values.reshape(len(self.values), -1)

    def weighted_sum(self, weights: Tensor) -> Tensor:
        return (weights @ self.rows()).view(self.values.shape[1:])

    def finite(self) -> "Dense":
        return Dense(self.values.nan_to_num(0, 0, 0))


@dataclass(frozen=True)
class Outer:
    """The same, where each gradient is an outer product and is kept as its two vectors."""

    left: Tensor
    right: Tensor

    def norms(self) -> Tensor:
        return _norms_at_most(self.left) * _norms_at_most(self.right)

    def rows(self) -> Tensor:
        return (self.left[:, :, None] * self.right[:, None]).flatten(1).nan_to_num_(0, 0, 0)

    def weighted_sum(self, weights: Tensor) -> Tensor:
        return (self.left * weights[:, None]).T @ self.right

    def finite(self) -> "Outer":
        return Outer(self.left.nan_to_num(0, 0, 0), self.right.nan_to_num(0, 0, 0))


@dataclass(frozen=True)
class Sliced:
    """The same, where only some of the `filters` have a gradient."""

    kept: Dense
    channels: Tensor
    filters: int

    def norms(self) -> Tensor:
        return self.kept.norms()

    def rows(self) -> Tensor:
        return spread(self.kept.values, 1, self.channels, self.filters).flatten(1)

    def weighted_sum(self, weights: Tensor) -> Tensor:
        return spread(self.kept.weighted_sum(weights), 0, self.channels, self.filters)

    def finite(self) -> "Sliced":
        return replace(self, kept=self.kept.finite())


Part = Dense | Outer | Sliced


def _norms_at_most(rows: Tensor) -> Tensor:
    """With room for squares that underflow: beside a huge factor, they would escape the clipping."""
    return rows.norm(dim=1) + math.sqrt(rows.shape[1] * torch.finfo(torch.float32).tiny)


def has_rule(layer: nn.Module) -> bool:
    from opacus import GradSampleModule

    return type(layer) in GradSampleModule.GRAD_SAMPLERS


def parts_of(
    layer: nn.Module, inputs: Tensor, backprops: Tensor, channels: Tensor | None = None
) -> Iterator[tuple[Tensor, Part]]:
    """Opacus's rule for the layer, unless there is a quicker one here. Only `channels` get a gradient."""
    from opacus import GradSampleModule

    dtype = next(layer.parameters()).dtype
    inputs, backprops = inputs.to(dtype) if inputs.is_floating_point() else inputs, backprops.to(dtype)
    if channels is not None:
        filters, backprops = backprops.shape[1], select(backprops, channels)
        if _is_plain_convolution(layer) and layer.groups == 1:
            for parameter, part in _convolution_parts(layer, inputs, backprops):
                yield parameter, Sliced(part, channels, filters)
            return
        backprops = spread(backprops, 1, channels, filters)
    if isinstance(layer, nn.Linear) and inputs.ndim == 2:
        yield layer.weight, Outer(backprops, inputs)
        if layer.bias is not None:
            yield layer.bias, Dense(backprops)
    elif _is_plain_convolution(layer):
        yield from _convolution_parts(layer, inputs, backprops)
    else:
        rule = GradSampleModule.GRAD_SAMPLERS[type(layer)]
        for parameter, values in rule(layer, [inputs], backprops).items():
            yield parameter, Dense(values)


def _is_plain_convolution(layer: nn.Module) -> TypeGuard[nn.Conv2d]:
    return (
        isinstance(layer, nn.Conv2d) and layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
    )


def _convolution_parts(conv: nn.Conv2d, inputs: Tensor, backprops: Tensor) -> Iterator[tuple[Tensor, Dense]]:
    yield conv.weight, Dense(_filter_gradients(conv, inputs, backprops))
    if conv.bias is not None:
        yield conv.bias, Dense(backprops.sum((2, 3)))


def _filter_gradients(conv: nn.Conv2d, inputs: Tensor, backprops: Tensor) -> Tensor:
    """One grouped convolution, with the examples as its groups, so that no patches are copied out."""
    (count, outputs), kernel = backprops.shape[:2], conv.weight.shape[1:]
    return conv2d_weight(
        inputs.flatten(0, 1)[None],
        (count * outputs, *kernel),
        backprops.flatten(0, 1)[None],
        conv.stride,
        conv.padding,
        conv.dilation,
        count * conv.groups,
    ).unflatten(0, (count, outputs))
