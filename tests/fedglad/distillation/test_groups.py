from dataclasses import replace

import pytest
import torch

from fedglad.config.distill import DistillSettings
from fedglad.core.seeds import Seed
from fedglad.distillation.allocation import by_share, per_class, round_budget, spread
from fedglad.distillation.clustering import cluster
from fedglad.distillation.source import Source
from tests.fedglad import toy


def test_clustering_finds_separate_blobs():
    blobs = torch.arange(3).repeat_interleave(8)
    points = 10.0 * torch.eye(3)[blobs] + torch.randn(24, 3, generator=Seed(0).generator())
    groups = cluster(points, 3, 5, Seed(0))
    assert torch.equal(groups[:, None] == groups, blobs[:, None] == blobs)


@pytest.mark.parametrize("seed", range(25))
def test_no_group_is_too_small(seed):
    random = Seed(seed).generator()
    count = int(torch.randint(5, 60, (), generator=random))
    points = torch.randn(count, 4, generator=random).pow(5) * (seed % 5 != 0)  # outliers, or all alike
    assert torch.bincount(cluster(points, count // 5, 5, Seed(seed)), minlength=count // 5).min() >= 5


def test_a_small_class_has_fewer_groups_than_images():
    plan = toy.plan(space="p")
    problem = plan.method.problem({1: 10}, None, Seed(0))
    pairing = replace(problem, source=Source(plan.training_data, 3, plan.context.compute)).by_group
    assert pairing.pictures == [2, 2, 1, 1, 1, 1, 1, 1] == spread(10, 8)
    assert sorted(torch.cat(pairing.cells.members).tolist()) == list(range(40, 80))


def test_duplicates_count_as_one_example():
    plan = toy.plan(space="p")
    rows = torch.cat([torch.arange(6).repeat(10), torch.arange(40, 80)])
    source = Source(plan.training_data.subset(rows), 3, plan.context.compute)
    assert (source.class_counts(), source.class_totals().counts) == ([60, 40, 0], [6, 40, 0])
    assert source.classes([0]).members[0].tolist() == list(range(6))
    fitted, held = source.split
    assert (fitted.class_counts(), held.class_counts()) == ([6, 37, 0], [0, 3, 0])


def test_allocation_by_hand():
    counts = [300, 9, 100, 12]
    assert per_class(counts, 7) == {0: 7, 2: 7, 3: 7}
    assert by_share(counts, quota=8, tiles=1) == {0: 6, 2: 2}
    assert by_share(counts, quota=1000, tiles=4) == {0: 15, 2: 5, 3: 1}
    assert by_share([3, 4], quota=5, tiles=1) == {}


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({"rounds": 3}, 28),
        ({"rounds": 3, "pool": "all"}, 9),
        ({"rounds": 4, "distil_every": 2, "pool": "all"}, 14),
        ({"rounds": 4, "schedule_rounds": 2, "pool": "all"}, 14),
    ],
)
def test_a_rounds_part_of_the_budget(options, size):
    assert round_budget(DistillSettings.resolve({"distil_every": 1}, options), 28) == size
