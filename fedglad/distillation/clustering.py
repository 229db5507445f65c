"""k-means in which no cluster is smaller than a given size."""

import torch
from torch import Tensor

from fedglad.core.seeds import Seed

ITERATIONS = 8


def cluster(points: Tensor, count: int, smallest: int, seed: Seed) -> Tensor:
    """Each point's cluster. Several clusters need `smallest` points each."""
    smallest = min(smallest, len(points))
    centres = points[torch.randperm(len(points), generator=seed.generator())[:count]]
    for _ in range(ITERATIONS):
        clusters = _assign(torch.cdist(points, centres), smallest)
        centres = cluster_means(points, clusters, count)
    return clusters


def cluster_means(points: Tensor, clusters: Tensor, count: int) -> Tensor:
    sums = points.new_zeros(count, points.shape[1]).index_add_(0, clusters, points)
    return sums / torch.bincount(clusters, minlength=count)[:, None]


def _assign(distances: Tensor, smallest: int) -> Tensor:
    """Points join their nearest centre, after each centre, the least popular first, has taken its minimum."""
    clusters = distances.argmin(1)
    free = distances.T.clone()
    for centre in torch.bincount(clusters, minlength=len(free)).argsort(stable=True).tolist():
        taken = free[centre].topk(smallest, largest=False).indices
        clusters[taken] = centre
        free[:, taken] = torch.inf
    return clusters
