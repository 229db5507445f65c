"""What a private client sends follows from its noised releases alone, and each of those hides one example."""

import json
import math

import numpy as np
import pytest
import torch

import fedglad
from fedglad.config.distill import DistillSettings
from fedglad.core.errors import InputError
from fedglad.core.meter import UNWATCHED
from fedglad.core.records import Record
from fedglad.core.seeds import Seed
from fedglad.distillation.private_source import TARGETS, PrivateSource
from fedglad.federation import private
from fedglad.federation.messages import Exchange, Request
from fedglad.federation.methods.base import Turn
from fedglad.federation.methods.fedglad import TRAIN_AND_DISTIL
from fedglad.privacy.journal import Journal, TurnReleases
from fedglad.privacy.ledger import BudgetExhausted, Ledger
from fedglad.privacy.secret import Secret
from fedglad.training.examples import ImageSet
from tests.fedglad import toy
from tests.fedglad.privacy.reference import independent_epsilon

PRIVATE = {"epsilon": 500, "space": "p", "nworkers": 1, "targets": 2, "lot_size": 120}
VARIANTS = [
    {"objective": "clusters", "prior_shift": 1.0},
    {"objective": "clusters", "augment_matching": True, "tiles": 4},
    {"objective": "dm"},
    {"objective": "dc"},
    {"objective": "mtt"},
]


class Script(Secret):
    """It takes every example into every lot, notes each release, and can answer with another's results."""

    def __init__(self, replay=None):
        super().__init__(np.random.default_rng(0))
        self.clean, self.deviations, self.released, self.replay = [], [], [], replay

    def lot(self, size, rate):
        return torch.arange(size)

    def noised(self, total, deviation):
        result = self.replay.released[len(self.clean)] if self.replay else super().noised(total, deviation)
        self.clean.append(total.clone())
        self.deviations.append(deviation)
        self.released.append(result.clone())
        return result.clone()


def take_turn(plan, examples, secret, ledger):
    """A client's upload in the last round, and the noise multiplier that each call of `noised` paid for."""
    context, paid = plan.context, []
    account = Ledger(ledger).declare("run", private.client_mechanisms(context, 0))

    class Watched(TurnReleases):
        def once(self, name, times, measure):
            paid.append((len(secret.clean), account.charge(name, times)))
            return measure(paid[-1][1])

    releases = Watched(Journal(account, ledger.parent), "request", secret)
    source = PrivateSource(examples, 120, context.shape, 3, context.compute, plan.settings, releases, False)
    request = Request(
        plan.settings.rounds, TRAIN_AND_DISTIL, Record({"weights": plan.method.start().weights})
    )
    upload, _ = plan.method.client(Turn(request, 0, source, Record(), Seed(0), UNWATCHED))
    return upload, paid


def examples_of(plan):
    return ImageSet(*plan.training_data.batch(torch.arange(120)))


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_other_data_with_the_same_releases_gives_the_same_upload(variant, tmp_path):
    plan, first = toy.plan(**PRIVATE | variant, rounds=2), Script()
    upload, _ = take_turn(plan, examples_of(plan), first, tmp_path / "a.json")
    unrelated = ImageSet(torch.randn(7, 1, 32, 32, generator=Seed(1).generator()), torch.zeros(7).long())
    again, _ = take_turn(plan, unrelated, Script(first), tmp_path / "b.json")
    assert len(upload.values["labels"]) == 6
    assert again.digest() == upload.digest()


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
@pytest.mark.parametrize("added", ["ordinary", "huge", "nan", "alone in its class"])
def test_one_example_moves_each_release_by_at_most_what_its_noise_is_scaled_to(variant, added, tmp_path):
    plan, first = toy.plan(**PRIVATE | variant, rounds=2), Script()
    whole = examples_of(plan)
    take_turn(plan, whole, first, tmp_path / "released.json")
    base = ImageSet(whole.images[:80], whole.labels[:80]) if added == "alone in its class" else whole
    scale = {"huge": 1e4, "nan": math.nan}.get(added, 1)
    more = ImageSet.join([base, ImageSet(whole.images[:1] * scale, torch.tensor([2]))])
    without, with_it = Script(first), Script(first)
    take_turn(plan, base, without, tmp_path / "without.json")
    _, paid = take_turn(plan, more, with_it, tmp_path / "with.json")

    ends, largest = [start for start, _ in paid[1:]] + [len(with_it.clean)], 0
    for (start, mechanism), end in zip(paid, ends, strict=True):
        moves = [
            (with_it.clean[i] - without.clean[i]).norm() / with_it.deviations[i] for i in range(start, end)
        ]
        # In units of what was paid for: 1 is the most that `count` steps may move, taken together.
        share = math.hypot(*moves) * mechanism.noise_multiplier / math.sqrt(mechanism.count)
        assert share <= 1.002
        largest = max(largest, share)
    assert largest > 0.99  # the bound is tight, so the comparison is in the right units


def test_a_client_that_holds_none_of_a_class_is_measured_for_it_all_the_same(tmp_path):
    plan, first = toy.plan(**PRIVATE), Script()
    whole = examples_of(plan)
    take_turn(plan, whole, first, tmp_path / "a.json")
    upload, _ = take_turn(
        plan, ImageSet(whole.images[:0], whole.labels[:0]), Script(first), tmp_path / "b.json"
    )
    assert upload.values["labels"] == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize(
    "options",
    [
        {"frac": 0.7, "nworkers": 3, "rounds": 3, "distil_every": 2, "beta": 1.0},
        {"method": "fedavg", "prior_shift": 1.0},
        {"method": "fedprox"},
        {"method": "feddg"},
    ],
    ids=str,
)
def test_each_clients_epsilon_agrees_with_an_independent_accountant(options, tmp_path):
    given = PRIVATE | {"epsilon": 8, "nworkers": 2, "lot_size": 16, "batch_real": 5} | options
    summary = toy.distill(tmp_path, **given).summary["privacy"]
    assert json.loads((tmp_path / "summary.json").read_text())["privacy"] == summary
    for client in summary["clients"]:
        spent = [
            (one["rate"], one["noise_multiplier"], one["count"]) for one in client["mechanisms"].values()
        ]
        assert client["epsilon"] == pytest.approx(independent_epsilon(spent, 1e-5), rel=0.03)
    assert 0 < summary["epsilon"] == max(client["epsilon"] for client in summary["clients"]) <= 8
    assert "frac" in options or summary["epsilon"] > 7.8  # a client that sits out spends less


def test_two_runs_with_one_seed_differ(tmp_path):
    first, second = (toy.distill(tmp_path / name, **PRIVATE).images for name in "ab")
    assert first.shape == second.shape
    assert not torch.equal(first, second)


def test_nothing_is_measured_once_the_budget_is_spent(tmp_path):
    plan = toy.plan(**PRIVATE)
    account = Ledger(tmp_path / "ledger.json").declare("run", private.client_mechanisms(plan.context, 0))
    request = Request(1, Exchange("measure", frozenset()), Record())
    source = plan.source(0, Journal(account, tmp_path / "releases")).in_turn(request)
    cells = source.clusters({0: 1}, None, None, Seed(0))
    account.charge(TARGETS, account.declared()[TARGETS].count)
    with pytest.raises(BudgetExhausted):
        source.means(cells, lambda images, _: images.flatten(1), None, Seed(0))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"pix_init": "real"}, "real images"),
        ({"norm": "batch"}, "batch normalisation"),
        ({"method": "fedaf"}, "FedAF"),
        ({"method": "fedglad", "objective": "ridge"}, "--objective clusters"),
    ],
)
def test_what_cannot_be_private_is_refused_before_anything_is_written(options, reason, tmp_path):
    with pytest.raises(InputError, match=reason):
        toy.distill(tmp_path / "run", **PRIVATE | options)
    assert not (tmp_path / "run").exists()


def test_nan_pixels_are_refused_before_any_budget_is_spent(tmp_path):
    (x_train, y_train), _, (x_test, y_test) = toy.arrays()
    x_train = x_train[:, 0] / 255
    x_train[5, 3, 3] = math.nan
    np.savez(tmp_path / "x.npz", x_train=x_train, y_train=y_train, x_test=x_test[:, 0] / 255, y_test=y_test)
    with pytest.raises(InputError, match="NaN"):
        fedglad.distill(data_path=tmp_path / "x.npz", out=tmp_path / "run", **toy.options(**PRIVATE))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("options", [{}, {"data_path": "test.npz", "holdout": 10}], ids=str)
def test_clients_images_are_never_taken_for_scoring(options):
    given = {"epsilon": 1, "client_dirs": ["north", "south"]}
    private.check(DistillSettings.resolve(given | {"data_path": "test.npz"}))
    with pytest.raises(InputError, match="without noise"):
        private.check(DistillSettings.resolve(given | options))


def test_a_model_that_keeps_its_batch_norms_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(InputError, match="BatchNorm2d"):
        toy.distill(tmp_path / "run", **PRIVATE, model="shufflenet_v2_x0_5", width=None)
    assert not (tmp_path / "run").exists()


def test_a_range_that_follows_the_data_is_refused(tmp_path):
    (x, y), _, _ = toy.arrays()
    np.savez(tmp_path / "x.npz", images=x[:, 0] - 75.5, labels=y)
    with pytest.raises(InputError, match="--window"):
        fedglad.distill(data_path=tmp_path / "x.npz", out=tmp_path / "run", **toy.options(**PRIVATE))
    assert not (tmp_path / "run").exists()
