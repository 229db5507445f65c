"""The one mechanism that every release goes through, and the arithmetic of its Rényi cost."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import gammaln

from fedglad.core.errors import InputError

MAX_COUNT = 10**9
ORDERS = tuple(sorted({round(2 ** (i / 6)) for i in range(6, 73)}))
"""Rényi orders from 2 to 4096. Opacus's own end at 63, and cannot certify an ε below 0.103."""


@dataclass(frozen=True, order=True)
class Mechanism:
    """`count` noised sums, each over a new Poisson lot whose examples are clipped to a bound."""

    rate: float
    """q, the chance that an example is in a lot."""
    noise_multiplier: float
    """σ, the noise's deviation over the clip bound."""
    count: int

    def __post_init__(self) -> None:
        if not 0 < self.rate <= 1:
            raise InputError(f"A sampling rate must be above 0 and at most 1, not {self.rate}.")
        if not 1e-3 <= self.noise_multiplier <= 1e9:
            raise InputError(f"A noise multiplier must be from 0.001 to 1e9, not {self.noise_multiplier}.")
        if not isinstance(self.count, int) or not 0 <= self.count <= MAX_COUNT:
            raise InputError(f"A mechanism runs a whole number of times, up to 1e9, not {self.count}.")

    def renyi_cost(self, order: int) -> float:
        return self.count * float(step_cost(self.rate, 1 / self.noise_multiplier, order))


def merged(mechanisms: Iterable[Mechanism]) -> tuple[Mechanism, ...]:
    """The same releases in one canonical form: alike ones joined, unused ones dropped."""
    counts: Counter[tuple[float, float]] = Counter()
    for mechanism in mechanisms:
        counts[mechanism.rate, mechanism.noise_multiplier] += mechanism.count
    return tuple(sorted(Mechanism(*kind, count) for kind, count in counts.items() if count))


def step_cost(rate: float, signal: ArrayLike, order: int) -> NDArray[np.float64]:
    """One step's Rényi divergence, for each `signal`: a contribution's norm over the noise's deviation.

    Mironov, Talwar and Zhang (2019), section 3.3, on arrays: a loop over terms would slow calibration.
    """
    half_square = np.square(signal, dtype=np.float64) / 2
    if rate == 1:
        return order * half_square
    k = np.arange(order + 1)
    chances = gammaln(order + 1) - gammaln(k + 1) - gammaln(order - k + 1)
    chances += k * math.log(rate) + (order - k) * math.log1p(-rate)
    terms = chances + np.multiply.outer(half_square, k * (k - 1))
    return np.maximum(np.logaddexp.reduce(terms, axis=-1), 0) / (order - 1)


def conversion(order: float, delta: float) -> float:
    """What a Rényi cost at `order` gains in becoming an ε at `delta` (Balle et al., 2020, theorem 21)."""
    return math.log1p(-1 / order) - math.log(delta * order) / (order - 1)


def check_delta(delta: float) -> None:
    if not 0 < delta < 1:
        raise InputError(f"δ must be above 0 and below 1, not {delta}. Try --delta 1e-5.")


def check_budget(epsilon: float, delta: float) -> None:
    check_delta(delta)
    if not 0 < epsilon < math.inf:
        raise InputError(f"ε must be a finite number above 0, not {epsilon}. Try --epsilon 3.")
