"""How many images each class gets, and which group of real examples each picture stands for."""

import heapq
from collections.abc import Sequence

from fedglad.distillation.source import SMALLEST_GROUP

SMALLEST_CLASS = 10
"""A client distils only the classes of which it has this many examples."""


def per_class(counts: Sequence[int], ipc: int) -> dict[int, int]:
    return {label: ipc for label, count in enumerate(counts) if count >= SMALLEST_CLASS}


def by_share(counts: Sequence[int], masses: Sequence[float], quota: int, tiles: int) -> dict[int, int]:
    """Share out `quota` images in proportion to mass (Sainte-Laguë), but none beyond a class's groups."""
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


def round_shares(rounds: int, growth: float, accumulate: bool) -> list[float]:
    """Each round's fraction of the final set: all rounds' images if they `accumulate`, else the last's."""
    sizes = [growth ** (index + 1 - rounds) for index in range(rounds)]
    return [size / sum(sizes) for size in sizes] if accumulate else sizes


def spread(pictures: int, groups: int) -> list[int]:
    """How many pictures each group has. A class with few examples has fewer groups than pictures."""
    return [pictures // groups + (group < pictures % groups) for group in range(groups)]
