"""Logistic regression on fixed features: how a set is used with a frozen backbone."""

import torch
import torch.nn.functional as F
from torch import Tensor

WEIGHT_DECAY = 1e-3
ITERATIONS = 150


def logistic_head(
    features: Tensor, targets: Tensor, classes: int, weight_decay: float = WEIGHT_DECAY
) -> tuple[Tensor, Tensor]:
    """The weight and bias for `F.linear` on such N×D features. `targets` are class ids or probabilities.

    The fit sees the features centred and scaled to a mean norm of 1, so one decay suits every backbone.
    It runs on the CPU, since L-BFGS reads the loss at every step.
    """
    points, targets = features.detach().cpu().float(), targets.cpu()
    centre = points.mean(0)
    scale = (points - centre).norm(dim=1).mean().clamp(min=1e-6)
    points = (points - centre) / scale
    weight, bias = (
        points.new_zeros(size, requires_grad=True) for size in ((classes, len(centre)), (classes,))
    )
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=ITERATIONS, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        value = (
            F.cross_entropy(F.linear(points, weight, bias), targets)
            + weight_decay / 2 * weight.square().sum()
        )
        value.backward()
        return value.detach()

    with torch.autocast("cpu", enabled=False):
        optimizer.step(loss)
        unscaled = weight.detach() / scale
        return unscaled.to(features.device), (bias.detach() - unscaled @ centre).to(features.device)
