"""Two ways to divide labelled samples among clients.

Both draw from NumPy's legacy generator, in the order of the code published with FedDG (arXiv 2312.01537), so
a seed gives the split that it gives there. The comments say where that code hangs or fails and this does not.
"""

import heapq

import numpy as np

from fedglad.core.errors import InputError
from fedglad.events import Listener, Notice, ignore

DIRICHLET_MINIMUM = 10
"""Samples that each client of a Dirichlet split holds."""

_RETRY_BUDGET = 50_000_000  # in samples shuffled: a second or two


def dirichlet_split(
    labels: np.ndarray, classes: int, clients: int, beta: float, seed: int, listener: Listener = ignore
) -> list[np.ndarray]:
    """Share out each class in proportions drawn from Dirichlet(β, …, β)."""
    _check_enough(len(labels), clients, DIRICHLET_MINIMUM)
    random = np.random.RandomState(seed)
    members = places_by_key(labels, classes)
    # The published loop has no bound. This one counts work, not seconds, so that every machine agrees.
    tries = max(_RETRY_BUDGET // (len(labels) + classes * (2000 + 10 * clients)), 1)
    for _ in range(tries):
        shuffled, counts = _draw_shares(members, clients, beta, random)
        if counts.sum(axis=0).min() >= DIRICHLET_MINIMUM:
            break
    owners = np.concatenate([np.repeat(np.arange(clients), row) for row in counts])
    shares = [random.permutation(shuffled[places]) for places in places_by_key(owners, clients)]
    return _top_up(shares, DIRICHLET_MINIMUM, listener)


def bias_split(
    labels: np.ndarray, classes: int, clients: int, bias: float, seed: int, listener: Listener = ignore
) -> list[np.ndarray]:
    """Give each class a block of clients, which gets each of its samples with probability `bias`."""
    _check_enough(len(labels), clients, 1)
    random = np.random.RandomState(seed)
    if bias == 0:
        owners = np.array([_any_client(clients, random) for _ in labels])
    else:
        u, v = random.random_sample((len(labels), 2)).T
        # If classes divides clients this is the published ⌊block·g + ⌊v·g⌋⌋, which is uneven otherwise.
        position = (_biased_blocks(labels, classes, bias, u) + v) * (clients / classes)
        owners = np.minimum(position.astype(np.int64), clients - 1)
    shares = places_by_key(owners, clients)
    return _top_up([shares[client] for client in random.permutation(clients)], 1, listener)


def places_by_key(keys: np.ndarray, count: int) -> list[np.ndarray]:
    """For each key from 0 to count − 1, the ascending places that hold it."""
    return np.split(np.argsort(keys, kind="stable"), np.cumsum(np.bincount(keys, minlength=count))[:-1])


def _check_enough(samples: int, clients: int, minimum: int) -> None:
    if samples < minimum * clients:
        remedy = f"Lower --nworkers to {samples // minimum} or fewer" if samples >= minimum else "Use --bias"
        raise InputError(
            f"{samples:,} training images cannot give {clients:,} clients at least {minimum} each. "
            f"{remedy}, or add data."
        )


def _draw_shares(
    members: list[np.ndarray], clients: int, beta: float, random: np.random.RandomState
) -> tuple[np.ndarray, np.ndarray]:
    """One try: the samples, shuffled within each class, and how many of each class each client takes."""
    fair_share = sum(map(len, members)) / clients
    held = np.zeros(clients, dtype=np.int64)
    shuffled, counts = [], []
    for indices in members:
        shuffled.append(random.permutation(indices))
        has_room = held < fair_share
        weights = random.dirichlet(np.full(clients, beta)) * has_room
        if not weights.sum() > 0:  # a tiny β underflows to zeros or NaN; its limit is a single taker
            weights = np.zeros(clients)
            weights[random.choice(np.flatnonzero(has_room)) if has_room.any() else 0] = 1
        cuts = (np.cumsum(weights / weights.sum()) * len(indices)).astype(np.int64)
        cuts[-1] = len(indices)
        counts.append(np.diff(cuts, prepend=0))
        held += counts[-1]
    return np.concatenate(shuffled), np.stack(counts)


def _any_client(clients: int, random: np.random.RandomState) -> int:
    random.random_sample(2)  # the published code makes its biased choice before discarding it
    return random.randint(clients)


def _biased_blocks(labels: np.ndarray, classes: int, bias: float, u: np.ndarray) -> np.ndarray:
    """The unit interval gives the sample's class a stretch of length `bias`, and the rest equal ones."""
    if bias == 1 or classes == 1:
        return labels
    other = (1 - bias) / (classes - 1)
    start = labels * other
    above = np.floor((u - start - bias) / other) + labels + 1
    return np.select([u < start, u > start + bias], [np.floor(u / other), above], labels)


def _top_up(shares: list[np.ndarray], minimum: int, listener: Listener) -> list[np.ndarray]:
    """Move samples, one at a time from whichever client is largest, until all hold `minimum`."""
    short = [client for client, share in enumerate(shares) if len(share) < minimum]
    if not short:
        return shares
    moved = sum(minimum - len(shares[client]) for client in short)
    lists = [share.tolist() for share in shares]
    largest = [(-len(share), client) for client, share in enumerate(shares)]
    heapq.heapify(largest)
    for client in short:
        while len(lists[client]) < minimum:
            giver = largest[0][1]
            lists[client].append(lists[giver].pop())
            heapq.heapreplace(largest, (-len(lists[giver]), giver))
    listener(
        Notice(
            f"The draw left {len(short):,} of {len(shares):,} clients with fewer than {minimum} images, "
            f"so {moved:,} were moved to them from the largest clients."
        )
    )
    return [np.array(indices, dtype=np.int64) for indices in lists]
