import math

import numpy as np
import pytest
import torch
from scipy.stats import mannwhitneyu, norm

from fedglad.audits import neighbours, sensitivity
from fedglad.audits.membership import attack
from fedglad.audits.sensitivity import Sensitivities, Step
from fedglad.models.build import build_model
from fedglad.models.names import ModelSpec
from fedglad.privacy.gradients import ExampleGradients
from fedglad.privacy.mechanism import Mechanism
from fedglad.training.examples import ImageSet, Normalisation, RealExamples
from tests.fedglad.privacy.reference import clipped, gradient_rows


def test_the_sensitivities_are_their_formulas(monkeypatch):
    draws = torch.Generator().manual_seed(0)
    examples = ImageSet(torch.randn(12, 1, 8, 8, generator=draws), torch.arange(12) % 3)
    network = build_model(ModelSpec("FF", 8), (1, 8, 8), 3, draws)
    raw = gradient_rows(network, examples.images, examples.labels).double()
    bound, sigma, q, alpha = float(raw[:5].norm(dim=1).mean()), 1.5, 0.3, 3
    g, before = clipped(raw, bound), [parameter.clone() for parameter in network.parameters()]
    monkeypatch.setattr(sensitivity, "_EXAMPLES_AT_ONCE", 2)
    sensitivities = Sensitivities(
        ExampleGradients(network, (1, 8, 8)), examples, Step(bound, sigma, q, 3.6, alpha)
    )
    others = [torch.tensor(rows) for rows in ([5, 6, 7], [0, 8, 9, 10], [11, 2])]
    figures, worst = sensitivities.measure(torch.arange(5), others), sensitivities.step.worst_cases(5)

    def renyi(target, reduce):
        batches = [reduce(g[rows], 0) for rows in others]
        squares = sum(batch.norm() ** 2 for batch in batches) - (alpha - 1) * target.norm() ** 2
        return squares - (sum(batches) - (alpha - 1) * target).norm() ** 2

    for i in range(5):
        rest, exponent = g[[j for j in range(5) if j != i]], g[i].norm() ** 2 / (2 * (sigma * bound) ** 2)
        terms = [
            math.comb(3, k) * (1 - q) ** (3 - k) * q**k * math.exp(k * (k - 1) * exponent) for k in range(4)
        ]
        wanted = {
            "norm": raw[i].norm(),
            "clipped_norm": g[i].norm(),
            "sum_sensitivity": g[i].norm() / 3.6,
            "mean_sensitivity": (g[:5].mean(0) - rest.mean(0)).norm(),
            "step_cost": math.log(sum(terms)) / (alpha - 1),
            "renyi_sum": renyi(rest.sum(0), torch.sum),
            "renyi_mean": renyi(rest.mean(0), torch.mean),
        }
        found = {name: float(values[i]) for name, values in figures.items()}
        assert found == pytest.approx({name: float(value) for name, value in wanted.items()}, rel=1e-4)
        assert all(found[name] <= 1.00001 * most for name, most in worst.items())
    assert worst["step_cost"] == pytest.approx(Mechanism(q, sigma, 1).renyi_cost(alpha))
    assert figures["step_cost"].min() < 0.99 * worst["step_cost"]
    assert sensitivities.measure(torch.arange(1), others)["mean_sensitivity"].isnan().all()
    assert all(map(torch.equal, before, network.parameters()))


def scores(random, shift, members=1500, others=1000):
    member = np.arange(members + others) < members
    return random.normal(size=len(member)) + shift * member, member, np.zeros(len(member), int)


def test_the_auc_is_mann_and_whitneys_with_ties():
    values, member, classes = scores(np.random.default_rng(0), 0.5)
    values = values.round()
    wanted = mannwhitneyu(values[member], values[~member]).statistic / (1500 * 1000)
    assert attack(values, member, classes).auc.value == pytest.approx(wanted)


@pytest.mark.parametrize("shift", [0, 1])
def test_the_intervals_cover_the_truth_and_the_flag_follows_it(shift):
    random = np.random.default_rng(1)
    results = [attack(*scores(random, shift)) for _ in range(200)]
    auc, found = norm.cdf(shift / 2**0.5), norm.sf(norm.isf(0.01) - shift)
    assert 0.91 < np.mean([result.auc.low <= auc <= result.auc.high for result in results]) < 0.99
    assert (
        np.mean([result.true_positives.low <= found <= result.true_positives.high for result in results])
        > 0.95
    )
    assert np.mean([result.true_positives.value for result in results]) == pytest.approx(found, rel=0.1)
    assert np.mean([result.flagged for result in results]) == pytest.approx(shift, abs=0.06)


def test_a_different_mix_of_classes_is_not_taken_for_a_leak():
    random = np.random.default_rng(2)
    values, member, _ = scores(random, 0)
    classes = (random.random(len(member)) < np.where(member, 0.9, 0.2)).astype(int)
    assert attack(values + 5 * classes, member, classes).auc.value == pytest.approx(0.5, abs=0.03)


def test_a_slight_difference_between_large_splits_is_shown_but_not_flagged():
    result = attack(*scores(np.random.default_rng(0), 0.03, members=60_000, others=30_000))
    assert (result.auc.low > 0.5, result.flagged) == (True, False)


def test_too_few_images_give_no_figure():
    random = np.random.default_rng(3)
    assert attack(*scores(random, 3, others=50)).true_positives is None
    assert attack(*scores(random, 3, others=5)) is None


def test_the_nearest_images_are_found_across_batches_and_groups(monkeypatch):
    draws = torch.Generator().manual_seed(0)
    stored, pictures = (
        torch.randint(256, (30, 1, 4, 4), generator=draws).byte(),
        torch.rand(9, 1, 4, 4, generator=draws),
    )
    real = RealExamples(stored, torch.arange(30), torch.arange(30), Normalisation([0.3], [0.2]))
    monkeypatch.setattr(neighbours, "_VALUES_AT_ONCE", 7 * 16)
    found = neighbours.nearest_distances(pictures, [real.subset(rows) for rows in torch.arange(30).split(20)])
    distances = (stored[:, None] / 255 - pictures).square().mean((2, 3, 4)).sqrt()
    assert found.nearest_real.equal(distances.argmin(0))
    torch.testing.assert_close(found.to_real, distances.amin(0))
    torch.testing.assert_close(found.to_set, distances.sort().values[:, :6])
