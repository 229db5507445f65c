import itertools

import pytest
import torch

from fedglad.evaluation.metrics import measure, summarise, validation_mean
from fedglad.evaluation.tables import at_most, printable, verdict


def test_figures_by_hand_when_a_class_does_not_occur():
    guesses, labels = torch.tensor([0, 0, 0, 1, 1, 2]), torch.tensor([0, 0, 0, 0, 1, 1])
    figures = measure(torch.eye(3)[guesses], labels)
    assert (figures["accuracy"], figures["recall"]) == (4 / 6, [3 / 4, 1 / 2, None])
    assert figures["balanced_accuracy"] == 5 / 8
    assert measure(torch.eye(2), torch.tensor([1, 1]))["auroc"] is None


@pytest.mark.parametrize("seed", range(5))
def test_auroc_is_the_share_of_pairs_in_order(seed):
    random = torch.Generator().manual_seed(seed)
    logits = torch.randn(8, 3, generator=random)[torch.randint(8, (30,), generator=random)]  # with ties
    labels, areas = torch.arange(30) % 3, []
    for label, scores in enumerate(logits.softmax(1).T):
        pairs = list(itertools.product(scores[labels == label].tolist(), scores[labels != label].tolist()))
        areas.append(sum((own > other) + (own == other) / 2 for own, other in pairs) / len(pairs))
    assert measure(logits, labels)["auroc"] == pytest.approx(sum(areas) / 3)


def test_auroc_still_ranks_a_confident_network():
    logits = torch.tensor([[0.0, 20], [0, 22], [0, 24], [0, 26]])
    assert measure(logits, torch.tensor([0, 0, 1, 1]))["auroc"] == 1


def scores_of(accuracy):
    figures = {"accuracy": accuracy, "balanced_accuracy": 0.5, "auroc": None, "recall": [0.2, None, 0.9]}
    return {"test": figures, "validation": figures}


def test_mean_spread_and_count_and_no_spread_from_one_run():
    three = summarise([scores_of(0.382), scores_of(0.364), scores_of(0.370)])
    assert (three["mean"], three["std"], three["runs"]) == pytest.approx((0.372, 0.009165, 3), abs=1e-6)
    assert summarise([scores_of(0.382)])["std"] is None


def test_each_figure_that_can_choose_a_round():
    expected = {"accuracy": 0.4, "balanced-accuracy": 0.5, "auroc": None, "worst-recall": 0.2}
    expected |= {"recall:c": 0.9, "recall:b": None}
    assert {figure: validation_mean([scores_of(0.4)], figure, "abc") for figure in expected} == expected


def test_the_verdict_puts_losses_first():
    rows = {"A": {"ior": 0.02}, "B": {"ior": -0.001}, "C": {"ior": 0.0}}
    assert verdict(rows) == (
        "The synthetic set loses to random real on B. The synthetic set ties with random real on C. "
        "The synthetic set wins on A."
    )


def test_epsilon_is_never_rounded_down():
    assert [at_most(epsilon) for epsilon in (1.0, 1.0001, 0.1, 2.981, 0)] == ["1", "1.01", "0.1", "2.99", "0"]


def test_a_class_name_cannot_steer_the_terminal():
    assert (printable("\x1b[2Jcat"), printable("狗")) == (r"'\x1b[2Jcat'", "狗")
