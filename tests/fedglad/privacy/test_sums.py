"""Private sums follow from their noised releases alone, and each of those hides one example."""

import math
import re

import numpy as np
import pytest
import torch

import fedglad
from fedglad.data.features import BATCH, features_of
from fedglad.federation import private
from fedglad.federation.methods.sums import sum_demands
from fedglad.models.backbones import load_backbone
from fedglad.privacy import sums
from fedglad.privacy.accounting import calibrate, epsilon_of
from fedglad.privacy.ledger import Ceiling
from fedglad.privacy.mechanism import Mechanism
from fedglad.privacy.outlook import USEFUL, outlook, relative_noise
from tests.fedglad import toy
from tests.fedglad.federation.test_private import Script
from tests.fedglad.pretrained import tiny_backbone
from tests.fedglad.privacy.reference import independent_epsilon

WIDTH = 12
ADDED = {
    "opposite": -torch.ones(WIDTH),
    "huge": torch.full((WIDTH,), -3e38),
    "tiny": torch.full((WIDTH,), -1e-40),
    "zero": torch.zeros(WIDTH),
    "nan": torch.full((WIDTH,), math.nan),
    "partly infinite": torch.tensor([math.inf, -math.inf] + [-1.0] * (WIDTH - 2)),
}


def released(features, labels, multiplier, replay=None):
    """The upload, and each release's name, clean value, bound and noised value."""
    log, draws = [], torch.Generator().manual_seed(0)

    def release(name, total, bound):
        noise = multiplier * bound * torch.randn((clean := total()).shape, generator=draws)
        log.append((name, clean, bound, replay[len(log)][3] if replay else clean + noise))
        return log[-1][3], multiplier

    found = sums.feature_sums(features, labels, 3, release)
    pixels = features.view(-1, 3, 2, 2)
    return found | {"image": sums.mean_image(lambda: pixels, float(found["examples"]), release)}, log


def data(count):
    return 1 + torch.randn(count, WIDTH, generator=torch.Generator().manual_seed(1)) / 3, torch.arange(
        count
    ) % 2


@pytest.mark.parametrize("multiplier", [0.01, 3, 1000])
@pytest.mark.parametrize("count", [0, 1, 200])
def test_one_example_moves_each_release_by_at_most_its_bound(count, multiplier):
    (features, labels), largest = data(count), dict.fromkeys(sums.QUERIES, 0.0)
    upload, without = released(features, labels, multiplier)
    assert all(x.isfinite().all() for x in upload.values())
    for row in ADDED.values():
        for label in (0, 2):  # the last class is otherwise empty
            more = torch.cat([row[None], features]), torch.cat([torch.tensor([label]), labels])
            for (name, before, bound, _), (_, after, same, _) in zip(
                without, released(*more, multiplier, without)[1], strict=True
            ):
                move = float((after - before).norm()) / bound
                assert move <= 1 + 1e-9 and same == bound, name
                largest[name] = max(largest[name], move)
    assert min(largest.values()) > 0.7  # so the bounds are in the right units


def test_other_features_with_the_same_releases_give_the_same_sums():
    upload, log = released(*data(200), 1)
    again, _ = released(torch.stack(list(ADDED.values())), torch.full((len(ADDED),), 2), 1, log)
    torch.testing.assert_close(again, upload, rtol=0, atol=0)
    assert {name: [one[0] for one in log].count(name) for name in sums.QUERIES} == {
        name: count for name, (count, _) in sums.QUERIES.items()
    }


def test_a_client_pays_for_each_release_and_its_upload_follows_from_them(tmp_path, monkeypatch):
    """Through a whole run, from images, with two backbones."""
    backbones = [tiny_backbone(tmp_path / "tiny"), "scattering"]
    brief = {"space": "p", "ipc": 1, "iterations": 0, "eval_mode": "none", "nworkers": 1, "epsilon": 2}
    (images, labels), _, test = toy.arrays()

    def run(name, rows, secret):
        monkeypatch.setattr(private, "Secret", lambda: secret)
        train = images[rows], labels[rows]
        result = fedglad.distill(dataset=(train, test), backbone=backbones, out=tmp_path / name, **brief)
        (turn,) = result.folder.glob("checkpoints/client_*")
        return result.summary["privacy"], turn.read_bytes()

    privacy, upload = run("all", slice(None), first := Script())
    second = Script(first)
    assert run("less", slice(1, None), second)[1] == upload
    moves = np.array([float((a - b).norm()) for a, b in zip(first.clean, second.clean, strict=True)])
    spent = [tuple(one.values()) for one in privacy["clients"][0]["mechanisms"].values()]
    paid = math.sqrt(sum(count / noise**2 for _, noise, count in spent))
    assert len(moves) == sum(count for *_, count in spent) == 12
    assert 0.3 * paid < np.linalg.norm(moves / first.deviations) <= paid
    assert 1.98 < privacy["epsilon"] == pytest.approx(independent_epsilon(spent, 1e-5), rel=2e-3)


@pytest.mark.parametrize("name", ["scattering", "tiny"])
def test_an_example_changes_no_others_features(name, tmp_path):
    backbone = load_backbone(tiny_backbone(tmp_path) if name == "tiny" else name)
    images, cpu = toy.arrays()[0][0][: BATCH + 2], torch.device("cpu")
    assert features_of(backbone, images, cpu)[1:].equal(features_of(backbone, images[1:], cpu))


@pytest.mark.parametrize(("epsilon", "delta"), [(0.3, 1e-5), (1, 1e-5), (10, 1e-8), (30, 1e-3)])
def test_unsampled_mechanisms_agree_with_an_independent_accountant(epsilon, delta):
    mechanisms = calibrate(sum_demands(2), epsilon, delta).values()
    exact = independent_epsilon([(1, one.noise_multiplier, one.count) for one in mechanisms], delta)
    assert 0.99 * epsilon <= epsilon_of(mechanisms, delta) == pytest.approx(exact, rel=0.01)
    assert epsilon_of(mechanisms, delta) <= epsilon


@pytest.mark.parametrize("epsilon", [0.1, 1, 3, 10, 1000])
def test_a_ceiling_admits_its_room_and_little_more(epsilon):
    ceiling, spent = Ceiling.at(epsilon, 1e-5), [Mechanism(0.01, 100 / epsilon + 2, 5)]

    def reached(more):
        return ceiling.reached_by([*spent, *calibrate(sum_demands(1), more, 1e-5).values()])

    assert reached(room := ceiling.room(spent)) <= epsilon < reached(1.02 * room + 0.01)


def test_the_outlooks_remedies_are_enough_and_little_more():
    def judged(epsilon, sizes):
        mechanisms = calibrate(sum_demands(1), epsilon, 1e-5)
        noise = relative_noise(mechanisms[sums.SUMS].noise_multiplier, 512, 8, sizes)
        return noise, outlook(mechanisms, 1e-5, 512, 8, sizes)

    assert relative_noise(2, 100, 5, [30, 40]) == 2
    images, epsilon = re.search(
        r"(?s)TOO NOISY.*about ([\d,]+) images or ε = ([\d.]+)\.", judged(1, [200] * 4)[1]
    ).groups()
    for noise, text in (judged(1, [int(images.replace(",", "")) / 4] * 4), judged(float(epsilon), [200] * 4)):
        assert 0.9 * USEFUL < noise < 1.01 * USEFUL
        assert "TOO NOISY" not in text


def test_a_small_folder_is_told_beforehand_that_it_is_too_small(tmp_path, monkeypatch):
    monkeypatch.setattr(private, "Secret", Script)
    (images, labels), _, _ = toy.arrays()
    np.savez(path := tmp_path / "own.npz", images=images[:, 0], labels=labels)
    for dry_run in (True, False):
        options = {"dry_run": dry_run, "listener": (said := []).append, "out": tmp_path / "run"}
        result = fedglad.distill(data_path=path, epsilon=0.5, nworkers=1, **options)
        assert "TOO NOISY" in str(said)
    assert "No set was made. A class must rise above the noise" in str(said)
    assert (len(result.images), result.summary["global_accuracy"]) == (0, None)
