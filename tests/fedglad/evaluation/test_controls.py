import json
import re
from dataclasses import replace

import numpy as np
import pytest
import torch

from fedglad.core.seeds import Seed
from fedglad.distillation.source import Source
from fedglad.evaluation import tuning
from fedglad.evaluation.controls import coreset, herding, k_centre, unfitted
from fedglad.evaluation.evaluator import Evaluator
from fedglad.evaluation.tables import CENTROIDS, CONTROLS, CORESETS, gaps, verdict
from fedglad.training.examples import ImageSet
from tests.fedglad import toy
from tests.fedglad.finished import command


def test_initial_images_do_not_depend_on_the_chunk_size():
    like = ImageSet(torch.zeros(5, 1, 32, 32), torch.tensor([0, 0, 1, 2, 2]))
    whole, chunked = (
        unfitted(like, toy.plan(sg_batch=size).context.renderer, Seed(0)).images for size in (5, 2)
    )
    torch.testing.assert_close(chunked, whole, atol=1e-4, rtol=0)
    assert not torch.allclose(whole[0], whole[1], atol=1e-2)


POINTS = torch.tensor([[0.0], [1.0], [2.0], [10.0], [11.0], [12.0], [34.0]])


def test_herding_by_hand():
    # The mean is 10, so it comes first. Then 11 is nearest, and 12 keeps the mean closer than 2 would.
    assert POINTS[herding(POINTS, 4, Seed(0))].flatten().tolist() == [10, 11, 12, 2]


def test_k_centre_takes_the_middle_of_each_cluster():
    assert sorted(k_centre(POINTS[:6], 2, Seed(0)).tolist()) == [1, 4]


@pytest.mark.parametrize("kind", CORESETS)
def test_a_coreset_has_the_sets_shape_and_its_own_classes_images(kind):
    plan = toy.plan(nworkers=1, space="p")
    like, data = ImageSet(torch.zeros(3, 1, 32, 32), torch.tensor([2, 0, 2])), plan.training_data
    found = coreset(kind, like, data, Source(data, 3, plan.context.compute), None, Seed(0))
    real, labels = data.batch(torch.arange(120))
    assert found.labels.tolist() == [0, 2, 2]
    if kind == CENTROIDS:
        torch.testing.assert_close(found.images[0], real[:40].mean(0))
    else:
        same = (found.images[:, None] == real).flatten(2).all(2)
        assert labels[same.nonzero()[:, 1]].tolist() == [0, 2, 2]


def test_the_verdict_is_against_the_best_control_that_ran(tmp_path):
    options = {"coresets": "first", "eval_mode": "S,VGG11-w8", "space": "p"}
    first, other = toy.distill(tmp_path, **options).summary["evaluation"].values()
    assert first["lead"] == first["synthetic"]["mean"] - max(first[name]["mean"] for name in CONTROLS)
    assert other["lead"] == other["ior"] and other.keys().isdisjoint(CORESETS)
    row = {"synthetic": {"mean": 0.6}, "random_real": {"mean": 0.5}, "herding": {"mean": 0.7}}
    assert verdict({"Net": row | gaps(row, False)}) == "The synthetic set loses to herding on Net."


def test_imbalanced_test_data_is_judged_by_balanced_accuracy(tmp_path):
    (x, y), _, (x_test, y_test) = toy.arrays()
    np.savez(
        path := tmp_path / "data.npz", x_train=x[:, 0], y_train=y, x_test=x_test[:43, 0], y_test=y_test[:43]
    )
    flags = [flag for flag in toy.flags(tmp_path, space="p", eval_mode="S") if "data_path" not in flag]
    said = command("distill", *flags, "--data-path", path, "--out", tmp_path / "run")
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    (row,) = summary["evaluation"].values()
    ours, theirs = (sum(row[name]["recall"]) / 3 for name in ("synthetic", "random_real"))
    assert row["lead"] == pytest.approx(ours - theirs) and ours != row["synthetic"]["mean"]
    assert f"{summary['global_balanced_accuracy']:.1%} balanced accuracy" in said
    assert re.search(rf"Balanced test accuracy.*\n.*\nConvNet-w8 +{100 * ours:.1f}", said)


def test_the_augmentation_under_which_real_images_validate_best_is_used_for_all(tmp_path, monkeypatch):
    train, events = Evaluator.train, []

    def crippling(evaluator, spec, examples, recipe, *rest):
        """Only shifts let a network learn."""
        recipe = replace(recipe, epochs=8, lr=recipe.lr * ("shift" in recipe.augmentation))
        return train(evaluator, spec, examples, recipe, *rest)

    monkeypatch.setattr(Evaluator, "train", crippling)
    options = {"dsa_strategy": "auto", "eval_mode": "S,VGG11-w8", "space": "p", "flip": False}
    evaluation = toy.distill(tmp_path, listener=events.append, **options).summary["evaluation"]
    assert {(row["recipe"]["augmentation"], row["recipe"]["flip"]) for row in evaluation.values()} == {
        ("flip_shift", False)
    }
    assert "Evaluating with augmentation shift." in str(events)


def test_private_data_does_not_choose_the_augmentation(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "score_augmentations", None)
    options = {"dsa_strategy": "auto", "eval_mode": "S", "space": "p", "epsilon": 200, "lot_size": 30}
    (row,) = toy.distill(tmp_path, **options).summary["evaluation"].values()
    assert row["recipe"]["augmentation"] == "crop_flip_scale_rotate"
