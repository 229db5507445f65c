"""How many images each class gets, and which cluster of real examples each picture stands for."""

import heapq
from collections.abc import Sequence

from fedglad.config.distill import DistillSettings
from fedglad.distillation.client_data import SMALLEST_CLUSTER

SMALLEST_CLASS = 10
"""A client distils only the classes of which it has this many examples."""


def per_class(counts: Sequence[int], ipc: int) -> dict[int, int]:
    return {label: ipc for label, count in enumerate(counts) if count >= SMALLEST_CLASS}


def by_share(counts: Sequence[int], quota: int, tiles: int) -> dict[int, int]:
    """Share out `quota` images in proportion to `counts` (Sainte-Laguë), at most one to five examples."""
    room = {label: max(counts[label] // (SMALLEST_CLUSTER * tiles), 1) for label in per_class(counts, 1)}
    images = dict.fromkeys(room, 0)
    claims = [(-float(counts[label]), label) for label in room]
    heapq.heapify(claims)
    for _ in range(min(quota, sum(room.values()))):
        _, label = heapq.heappop(claims)
        images[label] += 1
        if images[label] < room[label]:
            heapq.heappush(claims, (-counts[label] / (2 * images[label] + 1), label))
    return {label: count for label, count in images.items() if count}


def round_budget(settings: DistillSettings, budget: int) -> int:
    """A round's part of --budget, which bounds each round's images, or all rounds' with --pool all."""
    rounds = sum(map(settings.distils_in, range(1, settings.federation.planned_rounds + 1)))
    return budget // rounds if settings.federation.pool == "all" else budget


def spread(pictures: int, clusters: int) -> list[int]:
    """How many pictures each cluster has. A class with few examples has fewer clusters than pictures."""
    return [pictures // clusters + (cluster < pictures % clusters) for cluster in range(clusters)]
