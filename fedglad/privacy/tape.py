"""A record of one forward pass, from which one backward pass gives every example's gradients."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from fedglad.models.block import ConvBlock
from fedglad.models.kernel.binding import Algorithm, keep_images_apart
from fedglad.models.sparse import sparse_pass
from fedglad.privacy.rules import Dense, Part, parts_of


class Tape:
    """While it is open, it notes each call of `layers`, and of the native blocks that stand in for them."""

    def __init__(self, network: nn.Module, layers: Sequence[nn.Module]) -> None:
        self._network, self._layers = network, layers
        self._calls: list[tuple[nn.Module, Tensor, Tensor | None, GradientEdge]] = []
        self._blocks: list[tuple[ConvBlock, dict[str, Tensor]]] = []
        self._operands: list[GradientEdge] = []
        self._hooks = ExitStack()

    def __enter__(self) -> Self:
        for layer in self._layers:
            self._hooks.enter_context(layer.register_forward_hook(self._note_layer))
        for block in self._network.modules():
            if isinstance(block, ConvBlock):
                self._hooks.enter_context(block.register_forward_hook(self._note_block))
        return self

    def __exit__(self, *exception: object) -> None:
        self._hooks.close()

    def parts(self, loss: Tensor) -> Iterator[tuple[Tensor, Part]]:
        """Each parameter with its examples' gradients, once for every use of it."""
        edges = [edge for *_, edge in self._calls]
        backprops = torch.autograd.grad(loss, edges + self._operands, allow_unused=True)
        for (layer, inputs, channels, _), backprop in zip(self._calls, backprops, strict=False):
            if backprop is not None:
                yield from parts_of(layer, inputs, backprop, channels)
        for block, kept in self._blocks:
            yield from _native_parts(block, kept)

    def _note_call(self, layer: nn.Module, inputs: Tensor, output: GradientEdge) -> None:
        sparse, weight = sparse_pass(), getattr(layer, "weight", None)
        channels = sparse.drawn.get(weight) if sparse and weight is not None else None
        self._calls.append((layer, inputs.detach(), channels, output))

    def _note_layer(self, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        # An edge, unlike the output itself, is not moved on by a later in-place operation.
        self._note_call(layer, inputs[0], get_gradient_edge(output))

    def _note_block(self, block: ConvBlock, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if (kept := keep_images_apart(output)) is None:
            return
        self._blocks.append((block, kept))
        node: Any = output.grad_fn
        operands = [GradientEdge(*edge) for edge in node.next_functions if edge[0] is not None]
        if node.block.algorithm is Algorithm.GIVEN:  # PyTorch convolved, without calling the layer
            self._note_call(block.conv, inputs[0], operands[0])
        else:
            self._operands.append(operands[-1])  # autograd runs only the nodes that lead to what it is asked


def _native_parts(block: ConvBlock, kept: dict[str, Tensor]) -> Iterator[tuple[Tensor, Part]]:
    conv, norm = block.conv, block.norm
    if "weight" in kept:
        yield conv.weight, Dense(kept["weight"])
    if isinstance(norm, nn.GroupNorm):
        yield norm.weight, Dense(kept["scale"])
        yield norm.bias, Dense(kept["shift"])
    if "weight" in kept and conv.bias is not None:  # a norm cancels it
        yield conv.bias, Dense(torch.zeros_like(kept["shift"]) if "scale" in kept else kept["shift"])
