import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedglad.core.errors import InputError
from fedglad.data import partitioners
from fedglad.data.partition import class_counts
from fedglad.data.partitioners import bias_split, dirichlet_split


def assert_partition(clients, samples, count, minimum):
    assert len(clients) == count
    assert min(map(len, clients)) >= minimum
    assert np.array_equal(np.sort(np.concatenate(clients)), np.arange(samples))


@pytest.mark.parametrize(
    ("kind", "split", "parameter"), [("dirichlet", dirichlet_split, "beta"), ("bias", bias_split, "bias")]
)
def test_matches_the_published_partitioners(shared, kind, split, parameter):
    for case in json.loads((shared / "golden" / "partitions.json").read_text())[kind]:
        labels = np.arange(case["samples"]) % case["classes"]
        clients = split(labels, case["classes"], case["nworkers"], case[parameter], case["seed"])
        assert class_counts(labels, clients, case["classes"]).tolist() == case["class_counts"]
        assert [indices[:5].tolist() for indices in clients] == case["first_indices"]


@pytest.fixture
def few_tries(monkeypatch):
    monkeypatch.setattr(partitioners, "_RETRY_BUDGET", 1_000_000)


@pytest.mark.parametrize("beta", [0.01, 0.001, 1e-300])
def test_a_hopeless_draw_is_topped_up_and_says_so(few_tries, beta):
    notices = []
    clients = dirichlet_split(np.arange(50_000) % 10, 10, 100, beta, 0, notices.append)
    assert_partition(clients, 50_000, 100, 10)
    assert "moved to them from the largest" in notices[0].text


def test_exactly_ten_each_is_possible_and_fewer_is_explained(few_tries):
    assert_partition(dirichlet_split(np.arange(1000) % 100, 100, 100, 0.1, 0), 1000, 100, 10)
    with pytest.raises(InputError, match="Lower --nworkers to 9 or fewer"):
        dirichlet_split(np.arange(99) % 3, 3, 10, 0.5, 0)
    with pytest.raises(InputError, match="Lower --nworkers to 5 or fewer"):
        bias_split(np.arange(5) % 2, 2, 6, 0.5, 0)


def test_a_hundred_clients_at_the_usual_small_beta():
    assert_partition(dirichlet_split(np.arange(50_000) % 10, 10, 100, 0.1, 2020), 50_000, 100, 10)


@pytest.mark.parametrize("count", [3, 7, 15])
def test_bias_stays_even_when_classes_do_not_divide_clients(count):
    sizes = np.array([len(indices) for indices in bias_split(np.arange(60_000) % 10, 10, count, 0.6, 1)])
    assert np.abs(sizes / sizes.mean() - 1).max() < 0.05


def test_full_bias_gives_each_client_one_class():
    labels = np.arange(400) % 4
    counts = class_counts(labels, bias_split(labels, 4, 4, 1.0, 0), 4)
    assert sorted(counts.max(axis=1)) == [100] * 4


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(st.integers(0, 2**32 - 1), st.integers(2, 12), st.integers(1, 8), st.floats(0, 1))
def test_any_split_is_disjoint_complete_and_repeatable(seed, classes, count, level):
    labels = np.random.default_rng(seed).integers(0, classes - 1, 400)  # the last class is absent
    for split, parameter, minimum in ((dirichlet_split, 0.5 + level, 10), (bias_split, level, 1)):
        clients = split(labels, classes, count, parameter, seed)
        assert_partition(clients, 400, count, minimum)
        assert all(map(np.array_equal, clients, split(labels, classes, count, parameter, seed)))
