"""k-means in which no group is smaller than a given size."""

import torch
from torch import Tensor

from fedglad.core.seeds import Seed

ITERATIONS = 8


def cluster(points: Tensor, count: int, smallest: int, seed: Seed) -> Tensor:
    """Each point's group. Several groups need `smallest` points each."""
    smallest = min(smallest, len(points))
    centres = points[torch.randperm(len(points), generator=seed.generator())[:count]]
    for _ in range(ITERATIONS):
        groups = _assign(torch.cdist(points, centres), smallest)
        centres = group_means(points, groups, count)
    return groups


def group_means(points: Tensor, groups: Tensor, count: int) -> Tensor:
    sums = points.new_zeros(count, points.shape[1]).index_add_(0, groups, points)
    return sums / torch.bincount(groups, minlength=count)[:, None]


def _assign(distances: Tensor, smallest: int) -> Tensor:
    """Points join their nearest centre, after each centre, the least popular first, has taken its minimum."""
    groups = distances.argmin(1)
    free = distances.T.clone()
    for centre in torch.bincount(groups, minlength=len(free)).argsort(stable=True).tolist():
        taken = free[centre].topk(smallest, largest=False).indices
        groups[taken] = centre
        free[:, taken] = torch.inf
    return groups
