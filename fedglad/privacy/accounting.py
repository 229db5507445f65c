"""From mechanisms to ε, and from a target ε to the noise that meets it."""

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from scipy.optimize import brentq
from scipy.special import log_ndtr, ndtr

from fedglad.config.privacy import MAX_EPSILON, MIN_EPSILON
from fedglad.core.errors import InputError
from fedglad.privacy.mechanism import Mechanism, check_budget, check_delta, merged

_SLACK = 0.01  # the share of a budget that calibration may leave unspent
_MAX_TRIALS = 25


@dataclass(frozen=True)
class Demand:
    """A mechanism whose noise is still to be chosen."""

    rate: float
    count: int
    share: float = 1.0
    """Its part of the budget, relative to the others'. Shares add as Rényi costs do: roughly as ε²."""

    def __post_init__(self) -> None:
        Mechanism(self.rate, 1.0, self.count)
        if not 0 < self.share < math.inf:
            raise InputError(f"A share of the privacy budget must be above 0, not {self.share}.")

    @classmethod
    def epochs(cls, epochs: int, lot_size: int, nominal_size: int, share: float = 1.0) -> "Demand":
        """DP-SGD with q = lot size / nominal size, where an epoch is ⌈1/q⌉ lots."""
        return cls(min(1.0, lot_size / nominal_size), epochs * math.ceil(nominal_size / lot_size), share)


def epsilon_of(mechanisms: Iterable[Mechanism], delta: float) -> float:
    """An upper bound on the ε of all these releases together, usually within 2% of the exact figure."""
    check_delta(delta)
    return _epsilon(merged(mechanisms), delta)


def calibrate(demands: Mapping[str, Demand], epsilon: float, delta: float) -> dict[str, Mechanism]:
    """Mechanisms that together spend nearly all of (ε, δ), and never more. Unused demands get no share."""
    check_budget(epsilon, delta)
    if not MIN_EPSILON <= epsilon <= MAX_EPSILON:
        raise InputError(f"Noise cannot be set for ε = {epsilon:g}. Give --epsilon from 0.01 to 1000.")
    return dict(zip(demands, _calibrate(tuple(demands.values()), epsilon, delta), strict=True))


@functools.lru_cache(maxsize=4096)
def _epsilon(mechanisms: tuple[Mechanism, ...], delta: float) -> float:
    if not mechanisms:
        return 0.0
    if all(one.rate == 1 for one in mechanisms):  # they make one Gaussian mechanism, whose ε is known exactly
        mu = math.sqrt(sum(one.count / one.noise_multiplier**2 for one in mechanisms))
        if _delta(0, mu) <= delta:
            return 0.0
        return brentq(lambda epsilon: _delta(epsilon, mu) - delta, 0, mu * (mu + 80), xtol=1e-10) + 1e-9
    from fedglad.privacy.prv import upper_bound

    return upper_bound(mechanisms, delta)


@functools.lru_cache(maxsize=1024)
def _calibrate(demands: tuple[Demand, ...], epsilon: float, delta: float) -> tuple[Mechanism, ...]:
    """A secant search of ln ε over ln μ, kept inside a bracket. It usually ends at the second trial."""
    aim = epsilon * (1 - _SLACK / 2)
    position, slope = _central_limit(aim, delta), 1.15
    low, high, best, last = -math.inf, math.inf, None, None
    for _ in range(_MAX_TRIALS):
        trial = _noised(demands, position)
        spent = epsilon_of(trial, delta)
        if spent > epsilon:
            high = position
        elif spent >= epsilon * (1 - _SLACK) or not merged(trial):
            return trial
        else:
            low, best = position, trial
        miss = math.log(max(spent, 1e-9) / aim)
        if last is not None and position != last[0]:
            slope = max((miss - last[1]) / (position - last[0]), 1e-3)
        last = position, miss
        reach = 2 + abs(position)
        position -= max(-reach, min(miss / slope, reach))
        if not low < position < high:
            position = (low + high) / 2
    if best is None:
        raise InputError(
            f"No noise could be shown to give ε = {epsilon:g} at δ = {delta:g}. Raise --epsilon or --delta."
        )
    return best


def _noised(demands: tuple[Demand, ...], log_mu: float) -> tuple[Mechanism, ...]:
    """Give each demand its share of μ² = Σ count·q²·(exp(1/σ²) − 1) (Bu et al., 2020).

    That limit can understate ε, so it only proposes the noise: the accountant judges it.
    """
    whole = sum(demand.share for demand in demands if demand.count) or 1.0
    unsampled = all(demand.rate == 1 for demand in demands)

    def noised(demand: Demand) -> Mechanism:
        log_part = math.log(demand.share / whole / max(demand.count, 1)) - 2 * math.log(demand.rate)
        exponent = max(2 * log_mu + log_part, -40)
        if unsampled:  # then μ² = Σ count/σ² exactly
            precision = math.exp(exponent)
        else:
            precision = exponent if exponent > 40 else math.log1p(math.exp(exponent))
        return Mechanism(demand.rate, float(f"{min(precision, 1e6) ** -0.5:.5g}"), demand.count)

    return tuple(map(noised, demands))


def _central_limit(epsilon: float, delta: float) -> float:
    """ln μ of the one Gaussian mechanism that is exactly (ε, δ)-private (Balle and Wang, 2018)."""

    return brentq(lambda log_mu: _delta(epsilon, math.exp(log_mu)) - delta, -12, 6, xtol=1e-6)


def _delta(epsilon: float, mu: float) -> float:
    return ndtr(mu / 2 - epsilon / mu) - math.exp(epsilon + log_ndtr(-mu / 2 - epsilon / mu))
