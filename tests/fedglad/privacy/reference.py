"""Slow, obvious or independent versions of what the privacy code computes."""

import dp_accounting
import torch
import torch.nn.functional as F


def independent_epsilon(mechanisms, delta):
    """Google's accountant, for (rate, noise multiplier, count) triples."""
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=2e-3)
    for rate, noise, count in mechanisms:
        accountant.compose(
            dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(noise)), count
        )
    return accountant.get_epsilon(delta)


def gradient_rows(network, images, targets):
    """N×P, from one backward pass for each example."""
    rows = []
    for image, target in zip(images, targets, strict=True):
        loss = F.cross_entropy(network(image[None]), target[None])
        rows.append(torch.cat([part.flatten() for part in torch.autograd.grad(loss, network.parameters())]))
    return torch.stack(rows)


def clipped(rows, bound):
    return torch.stack([row * min(1, bound / row.norm()) for row in rows])
