import math
from dataclasses import astuple

import dp_accounting
import pytest
from opacus.accountants.analysis import prv

from fedglad.core.errors import InputError
from fedglad.privacy.accounting import Demand, calibrate, epsilon_of
from fedglad.privacy.mechanism import Mechanism
from fedglad.privacy.prv import MAX_POINTS
from tests.fedglad.privacy.reference import independent_epsilon


@pytest.mark.parametrize(
    "triples",
    [
        [(0.01, 1.1, 500)],
        [(1.0, 8.0, 3)],
        [(0.5, 0.8, 10)],
        [(0.04, 1.5, 120), (1.0, 20.0, 4), (0.3, 6.0, 25)],
    ],
)
def test_epsilon_is_just_above_an_independent_accountants(triples):
    theirs = independent_epsilon(triples, 1e-5)
    assert 0.995 * theirs <= epsilon_of([Mechanism(*one) for one in triples], 1e-5) <= 1.03 * theirs


@pytest.mark.parametrize(("rate", "noise", "order"), [(0.02, 1.0, 2), (0.3, 2.5, 17), (1.0, 4.0, 64)])
def test_the_renyi_cost_is_an_independent_accountants(rate, noise, order):
    accountant = dp_accounting.rdp.RdpAccountant([order])
    accountant.compose(dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(noise)), 7)
    assert Mechanism(rate, noise, 7).renyi_cost(order) == pytest.approx(accountant.rdp[0])


def test_nothing_released_costs_nothing_and_order_does_not_matter():
    first, second = Mechanism(0.1, 2.0, 5), Mechanism(1.0, 9.0, 1)
    assert epsilon_of([Mechanism(0.1, 2.0, 0)], 1e-5) == 0
    assert epsilon_of([first, second, first], 1e-5) == epsilon_of([second, Mechanism(0.1, 2.0, 10)], 1e-5)


@pytest.mark.parametrize(
    ("epsilon", "rate", "count", "delta"),
    [
        (0.01, 0.01, 100, 1e-5),
        (0.1, 0.05, 200, 1e-5),
        (1, 1.0, 1, 1e-5),
        (10, 0.1, 100, 1e-8),
        (50, 1.0, 30, 1e-5),
        (1000, 0.5, 10, 1e-5),
        (3, 1e-3, 10**7, 1e-12),
    ],
)
def test_calibration_meets_its_target_on_a_few_bounded_grids(monkeypatch, epsilon, rate, count, delta):
    sizes, discretize = [], prv.discretize
    monkeypatch.setattr(
        prv, "discretize", lambda loss, grid: sizes.append(grid.size) or discretize(loss, grid)
    )
    (mechanism,) = calibrate({"only": Demand(rate, count)}, epsilon, delta).values()
    assert (mechanism.rate, mechanism.count) == (rate, count)
    assert 0.98 * epsilon <= epsilon_of([mechanism], delta) <= epsilon
    assert len(sizes) <= 12
    assert max(sizes, default=0) <= 1.1 * MAX_POINTS


def test_demands_share_one_budget_and_an_unused_one_takes_none():
    demands = {"small": Demand(1.0, 4, 1), "large": Demand(1.0, 4, 9), "unused": Demand(0.1, 0, 100)}
    small, large, _ = calibrate(demands, 2, 1e-5).values()
    assert 1.9 < independent_epsilon([astuple(small), astuple(large)], 1e-5) <= 2
    assert small.noise_multiplier / large.noise_multiplier == pytest.approx(3, rel=0.03)


def test_the_sampling_rate_is_not_rounded_to_whole_batches():
    assert Demand.epochs(3, 256, 300) == Demand(256 / 300, 6)
    assert Demand.epochs(3, 256, 100) == Demand(1.0, 3)


@pytest.mark.parametrize(
    ("epsilon", "delta", "named"),
    [(bad, 1e-5, "--epsilon") for bad in (math.nan, 0, -1, math.inf, 1e-6, 1e6)]
    + [(1, bad, "--delta") for bad in (0, 1, -0.1, 2, math.nan)],
)
def test_an_impossible_budget_is_refused(epsilon, delta, named):
    with pytest.raises(InputError, match=named):
        calibrate({"only": Demand(0.1, 10)}, epsilon, delta)


@pytest.mark.parametrize("triple", [(0, 1, 1), (1.1, 1, 1), (0.5, 0, 1), (0.5, math.nan, 1), (0.5, 1, -1)])
def test_a_mechanism_that_protects_nothing_cannot_be_made(triple):
    with pytest.raises(InputError):
        Mechanism(*triple)
