"""Muon (Jordan et al., 2024): momentum whose every step is made nearly orthogonal."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

NEWTON_SCHULZ, ITERATIONS = (3.4445, -4.775, 2.0315), 3
STEP_SIZE = 0.4
"""The root mean square of an orthogonal step at a rate of 1. AdamW's is near it, so they share a rate."""
MAX_RANK = 1024
"""A larger matrix, such as torchvision's VGG has, takes far longer to orthogonalise than its batch takes."""


class Muon(torch.optim.AdamW):
    """For the weights of hidden convolutions and linear layers. The other parameters follow AdamW."""

    def __init__(
        self, network: nn.Module, lr: float, betas: tuple[float, float], weight_decay: float
    ) -> None:
        layers = [layer for layer in network.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
        hidden = {layer.weight: _matrix_shape(layer) for layer in layers if layer is not network.classifier}
        # A parametrised weight is computed, from parameters of other shapes.
        hidden = {x: sides for x, sides in hidden.items() if x.is_leaf and min(sides) <= MAX_RANK}
        others = [parameter for parameter in network.parameters() if parameter not in hidden]
        super().__init__(others, lr, betas, weight_decay=weight_decay, fused=True)
        by_shape = defaultdict[torch.Size, list[Tensor]](list)
        for weight in hidden:
            by_shape[weight.shape].append(weight)
        self._stacks = [
            (weights, torch.zeros_like(torch.stack(weights)).reshape(-1, *hidden[weights[0]]))
            for weights in by_shape.values()
        ]

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        super().step()
        lr, (beta, _), decay = (self.param_groups[0][key] for key in ("lr", "betas", "weight_decay"))
        for weights, momentum in self._stacks:
            # A plug-in may have a layer that it never uses.
            gradients = [torch.zeros_like(x) if x.grad is None else x.grad for x in weights]
            gradient = torch.stack(gradients).reshape(momentum.shape)
            ahead = gradient.add_(momentum.mul_(beta).add_(gradient), alpha=beta)  # Nesterov's
            steps = orthogonalised(ahead).reshape(-1, *weights[0].shape).unbind()
            torch._foreach_mul_(weights, 1 - lr * decay)
            torch._foreach_add_(weights, steps, alpha=-lr * STEP_SIZE * max(ahead.shape[1:]) ** 0.5)

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        for weights, _ in self._stacks:
            for weight in weights:
                weight.grad = None


def _matrix_shape(layer: nn.Conv2d | nn.Linear) -> tuple[int, int]:
    """Outputs by inputs. In a stack of networks, a weight holds several such matrices."""
    outputs, *inputs = layer.weight.shape[-4 if isinstance(layer, nn.Conv2d) else -2 :]
    return outputs, math.prod(inputs)


def orthogonalised(matrices: Tensor) -> Tensor:
    """A batch of matrices with the same singular vectors, and all but the least singular values near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    a, b, c = NEWTON_SCHULZ
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
