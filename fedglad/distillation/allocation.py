"""How many images each class gets, and which group of real examples each picture stands for."""

import heapq
import math
from collections.abc import Mapping, Sequence

from fedglad.config.distill import DistillSettings
from fedglad.distillation.client_data import SMALLEST_GROUP, Census

SMALLEST_CLASS = 10
"""A client distils only the classes of which it has this many examples."""


def per_class(counts: Sequence[int], ipc: int) -> dict[int, int]:
    return {label: ipc for label, count in enumerate(counts) if count >= SMALLEST_CLASS}


def by_share(census: Census, quota: int, tiles: int) -> dict[int, int]:
    """Share out `quota` images in proportion to mass (Sainte-Laguë), at most one to five examples."""
    counts, masses = census.counts, census.masses
    room = {label: max(counts[label] // (SMALLEST_GROUP * tiles), 1) for label in per_class(counts, 1)}
    images = dict.fromkeys(room, 0)
    claims = [(-masses[label], label) for label in room]
    heapq.heapify(claims)
    for _ in range(min(quota, sum(room.values()))):
        _, label = heapq.heappop(claims)
        images[label] += 1
        if images[label] < room[label]:
            heapq.heappush(claims, (-masses[label] / (2 * images[label] + 1), label))
    return {label: count for label, count in images.items() if count}


def of_pool(settings: DistillSettings, pooled: Mapping[int, int]) -> dict[int, int]:
    """The server's own set, given each class's count in the pool. It is empty if the pool stands as it is."""
    if settings.server_ipc:
        return dict.fromkeys(sorted(pooled), settings.server_ipc)
    if not settings.condense or max(pooled.values()) <= settings.condense:
        return {}
    return {label: min(pooled[label], settings.condense) for label in sorted(pooled)}


def round_budget(settings: DistillSettings, number: int) -> int:
    """A round's part of --budget, which bounds the last round's images, or all rounds' with --pool all."""
    assert settings.budget is not None
    planned, growth = settings.planned_rounds, 1 if settings.keep_latents else settings.growth
    sizes = [
        growth ** ((n - planned) / (settings.distil_every or 1)) * settings.distils_in(n)
        for n in range(1, planned + 1)
    ]
    share = sizes[min(number, planned) - 1] / (sum(sizes) if settings.pool == "all" else 1)
    return math.floor(settings.budget * share + 1e-9)


def spread(pictures: int, groups: int) -> list[int]:
    """How many pictures each group has. A class with few examples has fewer groups than pictures."""
    return [pictures // groups + (group < pictures % groups) for group in range(groups)]
