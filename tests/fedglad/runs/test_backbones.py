"""Whole commands with a pretrained backbone."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import fedglad
from fedglad.config.classify import ClassifySettings
from fedglad.config.distill import DistillSettings
from fedglad.core.errors import InputError
from fedglad.data.loading import load_dataset
from fedglad.models.backbones import Backbone, load_backbone
from tests.fedglad import toy
from tests.fedglad.pretrained import tiny_backbone
from tests.fedglad.training.tasks.jobs import Jobs, command

HEAD = {"classifier.weight", "classifier.bias"}


@pytest.fixture
def tiny(tmp_path):
    return tiny_backbone(tmp_path / "my models" / "tiny")


def accuracy(model):
    images, labels = toy.arrays()[2]
    with torch.no_grad():
        return float((model(images / 255).argmax(1) == labels).float().mean())


def test_only_the_head_travels_and_no_image_is_embedded_twice(tmp_path, monkeypatch):
    tiny, seen, call = tiny_backbone(tmp_path / "tiny", seed=7), [], Backbone.__call__
    monkeypatch.setattr(Backbone, "__call__", lambda self, x: seen.append(len(x)) or call(self, x))
    result = toy.distill(tmp_path / "run", method="fedavg", backbone=tiny, width=None, rounds=3)
    assert sum(seen) <= 128 + 64 + 64 + 2  # in whole batches; the last two are the model check's
    assert result.summary["upload_bytes"] == 3 * 2 * 4 * (16 + 1) * 3
    assert result.summary["backbones"] == {"./tiny": load_backbone(tiny).digest}
    assert load_file(result.folder / "model.safetensors").keys() == HEAD

    model = fedglad.load_model(result.folder)
    assert model.classes == ("0", "1", "2")
    assert accuracy(model) == pytest.approx(result.summary["global_accuracy"], abs=0.04)

    moved = shutil.move(tiny, tmp_path / "moved")
    assert fedglad.load_model(result.folder / "model.safetensors", moved).classifier.weight.any()
    tiny_backbone(tmp_path / "tiny", seed=1)
    with pytest.raises(InputError, match="other weights than the run used"):
        fedglad.load_model(result.folder)
    with pytest.raises(InputError, match=r"backbone \./tiny changed"):
        toy.distill(tmp_path / "run", method="fedavg", backbone=tiny, width=None, rounds=4, resume=True)


def test_a_set_is_fitted_under_one_backbone_and_judged_under_another(tmp_path, tiny):
    other, run = tiny_backbone(tmp_path / "my models" / "other", seed=1), tmp_path / "run"
    flags = toy.flags(
        tmp_path, method="fedglad", backbone=tiny, width=None, space="p", eval_mode=f"S,{other}"
    )
    assert (done := command("distill", *flags, "--out", run)).exit_code == 0, done.output
    assert list(json.loads((run / "summary.json").read_text())["evaluation"]) == ["./tiny", "./other"]
    assert command("export", run, "--out", tmp_path / "set.npz").exit_code == 0
    assert "my models" not in (tmp_path / "set.json").read_text()

    tiny_backbone(tmp_path / "my models" / "other", seed=2)
    assert "other weights than the run used" in command("evaluate", run).output


@pytest.mark.parametrize("privacy", [{}, {"epsilon": 8}])
@pytest.mark.parametrize("fine_tune", [0, 1])
def test_train_stores_what_it_trained(tmp_path, tiny, privacy, fine_tune):
    jobs = Jobs(tmp_path)
    summary = jobs.run(backbone=tiny, width=None, fine_tune=fine_tune, epochs=1, **privacy)
    assert summary["backbones"] == {"./tiny": load_backbone(tiny).digest}
    assert bool(summary["privacy"]) == bool(privacy)
    model = fedglad.load_model(tmp_path / "run")
    assert accuracy(model) == pytest.approx(summary["accuracy"], abs=0.04)
    tuned = {name: x for name, x in model.state_dict().items() if name not in HEAD}
    assert len(tuned) == 2 * fine_tune and model.classifier.weight.any()
    before = load_backbone(tiny).module.state_dict()
    assert not any(x.equal(before[name.removeprefix("trunk.")]) for name, x in tuned.items())


def test_a_training_resumes_only_on_the_same_weights(tmp_path, tiny):
    jobs, options = Jobs(tmp_path), {"backbone": tiny, "width": None}
    with pytest.raises(KeyboardInterrupt):
        jobs.run(stop_at=2, **options)
    tiny_backbone(tmp_path / "my models" / "tiny", seed=1)
    with pytest.raises(InputError, match="other weights than the run used"):
        jobs.run(resume=True, **options)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"fine_tune": 1}, "Give --backbone too"),
        ({"model": "some/model"}, "use --backbone some/model"),
        ({"model": "ViT", "backbone": "some/model"}, "Give only one"),
        ({"backbone": ["/a/best", "/b/best"]}, "both be called ./best"),
    ],
)
def test_settings_that_cannot_hold_are_refused(given, message):
    with pytest.raises(InputError, match=message):
        DistillSettings.resolve(given)


def test_a_backbone_keeps_more_of_large_photos(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(4, 240, 300, 3), dtype=np.uint8)
    np.savez(
        path := tmp_path / "photos.npz", x_train=images, y_train=[0, 1] * 2, x_test=~images, y_test=[0, 1] * 2
    )
    for given, side in (({}, 128), ({"backbone": "some/model"}, 256)):
        assert (
            load_dataset(DistillSettings.resolve(given, {"data_path": path}).data).train.images.shape[2]
            == side
        )


@pytest.mark.parametrize(
    ("given", "optimizer", "lr"),
    [
        ({}, "sgd", 0.05),
        ({"backbone": "some/model", "fine_tune": "0", "steps": 5}, "adam", 0.03),
        ({"backbone": "some/model", "epsilon": 1}, "sgd", 0.6),
        ({"backbone": "some/model", "fine_tune": "all"}, "adam", 2e-4),
    ],
)
def test_the_default_rate_suits_what_is_trained(given, optimizer, lr):
    settings = ClassifySettings.resolve(given)
    assert (settings.optimizer, settings.lr) == (optimizer, lr)
