"""Weighted k-means in which no group is smaller than a given size."""

import torch
from torch import Tensor

ITERATIONS = 8


def cluster(points: Tensor, weights: Tensor, centres: Tensor, smallest: int) -> Tensor:
    """Each point's group, starting from `centres`. Several centres need `smallest` points each."""
    smallest = min(smallest, len(points))
    for _ in range(ITERATIONS):
        groups = _assign(torch.cdist(points, centres), smallest)
        totals = torch.zeros(len(centres)).index_add_(0, groups, weights)
        centres = torch.zeros_like(centres).index_add_(0, groups, points * weights[:, None]) / totals[:, None]
    return groups


def _assign(distances: Tensor, smallest: int) -> Tensor:
    """Points join their nearest centre, after each centre, the least popular first, has taken its minimum."""
    groups = distances.argmin(1)
    free = distances.T.clone()
    for centre in torch.bincount(groups, minlength=len(free)).argsort(stable=True).tolist():
        taken = free[centre].topk(smallest, largest=False).indices
        groups[taken] = centre
        free[:, taken] = torch.inf
    return groups
