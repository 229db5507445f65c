"""Each example's own gradient, from one forward and one backward pass over a batch.

Opacus's hooks run beside an ordinary backward pass, whose weight gradients are thrown away. Here autograd
is asked only for the gradients at the layers' outputs, and a linear layer's are never multiplied out
(Goodfellow, 2015; Bu et al., 2023).
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from fedglad.models.network import Network
from fedglad.privacy.clipping import clip_factors
from fedglad.privacy.layers import check_layers
from fedglad.privacy.rules import Dense, Part, has_rule
from fedglad.privacy.tape import Tape

Context = Callable[[], AbstractContextManager[object]]

_PROBE_TOLERANCE = 0.02


class Criterion(Protocol):
    """A loss such as `F.cross_entropy`: the "mean" or "sum" over the examples of each one's own loss."""

    def __call__(self, logits: Tensor, targets: Tensor, /, *, reduction: str) -> Tensor: ...


@dataclass(frozen=True)
class Gradients:
    """The gradients of a batch's examples: one part for each trainable parameter, in the network's order."""

    parts: Sequence[Part]

    def norms(self) -> Tensor:
        return torch.stack([part.norms() for part in self.parts]).norm(dim=0)

    def clipped_sum(self, bound: float) -> list[Tensor]:
        """For each parameter, the sum over examples, each clipped as a whole."""
        factors, parts = self._clipping(bound)
        return [part.weighted_sum(factors) for part in parts]

    def clipped_rows(self, bound: float) -> Tensor:
        """N×P: each example's clipped gradient, with the parameters flattened one after another."""
        factors, parts = self._clipping(bound)
        return torch.cat([part.rows() for part in parts], 1).mul_(factors[:, None])

    def _clipping(self, bound: float) -> tuple[Tensor, Sequence[Part]]:
        factors = clip_factors(self.norms(), bound)
        # Zero times NaN is NaN. Asking a GPU whether there is any would stall it.
        clean = factors.is_cpu and bool(factors.all())
        return factors, self.parts if clean else [part.finite() for part in self.parts]


class ExampleGradients:
    """Gradients of a loss under one network, which no other thread may use meanwhile.

    The quick routes, fused and not, are first checked against autograd on random images. A network that fails
    both, having other layers or folding examples together, takes its examples one at a time.
    """

    def __init__(
        self,
        network: Network,
        shape: Sequence[int],
        autocast: Context = nullcontext,
        criterion: Criterion = F.cross_entropy,
    ) -> None:
        check_layers(network)
        self.network = network
        self.parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        self._layers = [
            layer for layer in network.modules() if any(p.requires_grad for p in layer.parameters(False))
        ]
        self._autocast: Context = nullcontext
        self._criterion: Criterion = F.mse_loss  # the probe's, which has a gradient for any number of logits
        self.batched = self.fused = False
        if all(map(has_rule, self._layers)):
            self._probe(shape)
        self._autocast, self._criterion = autocast, criterion

    def __call__(
        self, images: Tensor, targets: Tensor, draws: Generator | None = None, forward: Context = nullcontext
    ) -> Gradients:
        """For one or more images. `draws` feeds dropout, and `forward` surrounds each forward pass."""
        with torch.enable_grad():
            if self.batched:
                return self._together(images.detach(), targets, draws, forward, self.fused)
            return self._one_by_one(images.detach(), targets, draws, forward)

    def _loss(
        self, images: Tensor, targets: Tensor, draws: Generator | None, forward: Context, fused: bool = False
    ) -> Tensor:
        with forward(), self._autocast():
            logits = self.network(images, fused=fused, generator=draws)
            return self._criterion(logits.float(), targets, reduction="sum")

    def _together(
        self, images: Tensor, targets: Tensor, draws: Generator | None, forward: Context, fused: bool
    ) -> Gradients:
        with Tape(self.network, self._layers) as tape:
            loss = self._loss(images, targets, draws, forward, fused)
        parts: dict[Tensor, Part] = {}
        with torch.no_grad():
            for parameter, part in tape.parts(loss):
                if parameter in parts:  # it is used more than once
                    part = Dense((part.rows() + parts[parameter].rows()).view(-1, *parameter.shape))
                parts[parameter] = part
        return Gradients([parts[parameter] for parameter in self.parameters])

    def _one_by_one(
        self, images: Tensor, targets: Tensor, draws: Generator | None, forward: Context
    ) -> Gradients:
        stacks = [parameter.new_zeros(len(images), *parameter.shape) for parameter in self.parameters]
        for i in range(len(images)):
            loss = self._loss(images[i : i + 1], targets[i : i + 1], draws, forward)
            gradients = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
            for stack, gradient in zip(stacks, gradients, strict=True):
                stack[i] = gradient
        return Gradients([Dense(stack) for stack in stacks])

    @torch.enable_grad()
    def _probe(self, shape: Sequence[int]) -> None:
        """Choose the quickest route that is right for this network."""
        images = torch.randn(2, *shape, generator=Generator().manual_seed(0)).to(self.parameters[0])
        probe = images, images.new_ones(2, self.network.classifier.out_features), None, nullcontext

        def agrees(fused: bool) -> bool:
            try:
                quick = self._together(*probe, fused).clipped_rows(1.0)
            except (KeyError, IndexError, RuntimeError, ValueError):  # a layer is bypassed, or sees no batch
                return False
            return quick.shape == slow.shape and bool((quick - slow).norm() <= _PROBE_TOLERANCE * slow.norm())

        modes = {layer: layer.training for layer in self.network.modules()}
        self.network.eval()
        try:
            slow = self._one_by_one(*probe).clipped_rows(1.0)
            self.fused = agrees(fused=True)
            self.batched = self.fused or agrees(fused=False)
        finally:
            for layer, training in modes.items():
                layer.training = training
