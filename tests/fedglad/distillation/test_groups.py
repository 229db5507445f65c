from dataclasses import replace

import pytest
import torch

from fedglad.config.distill import DistillSettings
from fedglad.distillation.allocation import by_share, per_class, round_budget, spread
from fedglad.distillation.client_data import Census
from fedglad.distillation.clustering import cluster
from fedglad.distillation.source import Source, bounded_shares
from fedglad.seeds import Seed
from tests.fedglad import toy


def test_clustering_finds_separate_blobs():
    blobs = torch.arange(3).repeat_interleave(8)
    points = 10.0 * torch.eye(3)[blobs] + torch.randn(24, 3, generator=Seed(0).generator())
    assert cluster(points, torch.ones(24), points[[0, 8, 16]], 5).tolist() == blobs.tolist()


@pytest.mark.parametrize("seed", range(25))
def test_no_group_is_too_small_and_no_member_counts_for_more_than_a_fifth(seed):
    random = Seed(seed).generator()
    count = int(torch.randint(5, 60, (), generator=random))
    points = torch.randn(count, 4, generator=random).pow(5) * (seed % 5 != 0)  # outliers, or all alike
    weights = torch.rand(count, generator=random).pow(4) + 0.01
    groups = cluster(points, weights, points[: count // 5], 5)
    assert torch.bincount(groups, minlength=count // 5).min() >= 5
    for group in groups.unique():
        shares = bounded_shares(weights[groups == group])
        assert 0 < shares.min() <= shares.max() <= 0.2 + 1e-6
        assert shares.sum().item() == pytest.approx(1)


def test_shares_follow_the_weights_where_they_may():
    weights = torch.tensor([2.0] * 5 + [1.0] * 10)
    torch.testing.assert_close(bounded_shares(weights), weights / 20)


def test_a_small_class_has_fewer_groups_than_images():
    plan = toy.plan(space="p")
    problem = plan.method.problem({1: 10}, None, Seed(0))
    pairing = replace(problem, source=Source(plan.training_data, 3, plan.context.compute)).by_group
    assert pairing.pictures == [2, 2, 1, 1, 1, 1, 1, 1] == spread(10, 8)
    assert sorted(torch.cat(pairing.cells.members).tolist()) == list(range(40, 80))


def test_hard_examples_weigh_more():
    plan = toy.plan(space="p")
    judge, (images, labels) = plan.context.fresh_network(Seed(0)), plan.training_data.batch(torch.arange(120))
    weighing = Source(plan.training_data, 3, plan.context.compute).census(judge, 0.8)
    expected = 1 - 0.8 * judge(images).softmax(1)[torch.arange(120), labels]
    torch.testing.assert_close(weighing.weights, expected)
    assert weighing.masses == pytest.approx(expected.view(3, 40).sum(1).tolist())


def test_allocation_by_hand():
    counts = [300, 9, 100, 12]
    assert per_class(counts, 7) == {0: 7, 2: 7, 3: 7}
    assert by_share(Census(counts, [30, 100, 10, 0.1], 5), quota=8, tiles=1) == {0: 6, 2: 2}
    assert by_share(Census(counts, [1, 1, 1, 100], 5), quota=8, tiles=1) == {0: 3, 2: 3, 3: 2}
    assert by_share(Census(counts, [1, 1, 1, 1], 5), quota=1000, tiles=4) == {0: 15, 2: 5, 3: 1}
    assert by_share(Census([3, 4], [3, 4], 5), quota=5, tiles=1) == {}


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({"rounds": 3}, [7, 14, 28]),
        ({"rounds": 3, "pool": "all"}, [4, 8, 16]),
        ({"rounds": 4, "distil_every": 2}, [0, 14, 0, 28]),
        ({"rounds": 3, "distil_every": 0, "pool": "all"}, [0, 0, 28]),
        ({"rounds": 4, "schedule_rounds": 2}, [14, 28, 28, 28]),
    ],
)
def test_each_rounds_part_of_the_budget(options, sizes):
    settings = DistillSettings.resolve({"budget": 28, "growth": 2, "distil_every": 1}, options)
    assert [round_budget(settings, number + 1) for number in range(settings.rounds)] == sizes
