"""Opacus's PRV accountant (Gopi, Lee and Wutschitz, 2021), on a grid of bounded size."""

import math
from collections.abc import Sequence

import numpy as np
from opacus.accountants.analysis import prv
from opacus.accountants.analysis.rdp import compute_rdp
from scipy.fft import next_fast_len

from fedglad.privacy.mechanism import ORDERS, Mechanism, conversion

MAX_POINTS = 1 << 20
RELATIVE_ERROR = 0.01
_MAX_LOSS = 500  # its exponential must fit a double
_MIN_DELTA = 1e-10  # below this, the FFT's rounding shows
_LOW_ORDERS = (1.25, 1.5, 1.75, 2.5)


def upper_bound(mechanisms: Sequence[Mechanism], delta: float) -> float:
    """The smaller of two proven bounds on ε. Rényi's is looser, but holds where the grid cannot."""
    curve = _renyi_curve(mechanisms, delta)
    loose, steps = _renyi_epsilon(curve, delta), sum(mechanism.count for mechanism in mechanisms)
    delta_error = delta / 1000
    # The paper's remark 5.6. The whole curve bounds that of any one step.
    reach = _renyi_epsilon(curve, delta_error / (8 * steps)) + 3
    if loose == 0 or reach > _MAX_LOSS or delta < _MIN_DELTA:
        return loose
    error_per_mesh = math.sqrt(steps * math.log(12 / delta_error) / 2)
    error = max(min(RELATIVE_ERROR * loose, 0.5), 2 * reach / MAX_POINTS * error_per_mesh)
    if error >= 1:
        return loose
    mesh = error / error_per_mesh
    half = next_fast_len(math.ceil(reach / mesh) + 1, real=True)
    domain = prv.Domain(-(half - 1) * mesh, half * mesh, 2 * half)
    try:
        with np.errstate(all="ignore"):
            losses = [prv.discretize(_Loss(mechanism, domain), domain) for mechanism in mechanisms]
            composed = prv.compose_heterogeneous(losses, [mechanism.count for mechanism in mechanisms])
            _, _, tight = composed.compute_epsilon(delta, delta_error, error)
    except (RuntimeError, ValueError):  # Opacus's own checks of its precision
        return loose
    return max(float(tight), 0.0) if tight < loose else loose


def _renyi_curve(mechanisms: Sequence[Mechanism], delta: float) -> dict[float, float]:
    """The cost at each order that could matter."""
    curve: dict[float, float] = {}
    for order in ORDERS:
        curve[order] = sum(mechanism.renyi_cost(order) for mechanism in mechanisms)
        if curve[order] > 2 * conversion(order, delta * 1e-9):
            break
    if min(curve, key=lambda order: curve[order] + conversion(order, delta)) <= 3:
        for low in _LOW_ORDERS:
            curve[low] = sum(
                compute_rdp(q=one.rate, noise_multiplier=one.noise_multiplier, steps=one.count, orders=low)
                for one in mechanisms
            )
    return curve


def _renyi_epsilon(curve: dict[float, float], delta: float) -> float:
    return max(float(min(cost + conversion(order, delta) for order, cost in curve.items())), 0.0)


class _Loss(prv.TruncatedPrivacyRandomVariable):
    """One step's privacy loss. Opacus finds its mean by adaptive quadrature, which takes most of its time."""

    def __init__(self, mechanism: Mechanism, domain: prv.Domain) -> None:
        self.rate, self.sigma = mechanism.rate, mechanism.noise_multiplier
        super().__init__(prv.PoissonSubsampledGaussianPRV(self.rate, self.sigma), domain.t_min, domain.t_max)

    def mean(self) -> float:
        # The trapezoid rule over the noise, which converges geometrically on so smooth an integrand.
        z = np.linspace(-12, 12, 4001)
        density = np.exp(-(z**2) / 2)

        def given(contribution: int) -> float:
            exponent = z / self.sigma + (contribution - 0.5) / self.sigma**2
            loss = np.logaddexp(np.log1p(-self.rate), math.log(self.rate) + exponent)
            return float(np.average(loss, weights=density))

        return (1 - self.rate) * given(0) + self.rate * given(1)
