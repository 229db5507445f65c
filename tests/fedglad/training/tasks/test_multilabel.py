import math

import numpy as np
import pytest
import torch

from fedglad.models.build import build_model
from fedglad.models.names import ModelSpec
from fedglad.privacy.gradients import ExampleGradients
from fedglad.training.multilabel import attribute_accuracies, majority_accuracies, sigmoid_loss
from tests.fedglad import toy
from tests.fedglad.training.tasks.jobs import Jobs, command


@pytest.fixture
def jobs(tmp_path):
    """Each attribute is true of a third or two thirds of the images."""
    jobs = Jobs(tmp_path)
    arrays = dict(np.load(jobs.data))
    for split in ("train", "val", "test"):
        classes = np.unique(arrays[f"y_{split}"], return_inverse=True)[1]
        arrays[f"y_{split}"] = np.array([[1, 1, 0], [1, 0, 1], [0, 0, 0]])[classes]
    np.savez(jobs.data, **arrays, attributes=["Cloth", "Legs", "Sleeves"])
    return jobs


def test_loss_accuracy_and_baseline_by_hand():
    logits, targets = (
        torch.tensor([[0.0, math.log(3)], [-math.log(3), 9], [1, 1]]),
        torch.tensor([[1, 1], [1, 1], [0, 1]]),
    )
    assert sigmoid_loss(logits[:1], targets[:1]) == pytest.approx(math.log(2) + math.log(4 / 3))
    assert sigmoid_loss(logits, targets, reduction="sum") == pytest.approx(3 * sigmoid_loss(logits, targets))
    assert attribute_accuracies(logits, targets).tolist() == [0, 1]
    assert majority_accuracies(1 - targets).tolist() == pytest.approx([2 / 3, 1])


def test_each_example_is_clipped_by_its_own_gradient():
    draws = torch.Generator().manual_seed(0)
    network = build_model(ModelSpec("ConvNet", width=8), (1, 32, 32), 4, draws)
    images, targets = torch.randn(3, 1, 32, 32, generator=draws), torch.randint(2, (3, 4), generator=draws)
    expected = 0
    for image, target in zip(images, targets, strict=True):
        loss = sigmoid_loss(network(image[None]), target[None])
        gradient = torch.cat(
            [part.flatten() for part in torch.autograd.grad(loss, list(network.parameters()))]
        )
        expected = expected + gradient * min(1, 0.1 / gradient.norm())
    clipped = ExampleGradients(network, (1, 32, 32), criterion=sigmoid_loss)(images, targets).clipped_sum(0.1)
    torch.testing.assert_close(
        torch.cat([part.flatten() for part in clipped]), expected, atol=1e-5, rtol=1e-3
    )


@pytest.mark.parametrize("options", [{}, {"epsilon": 30, "lr": 0.3, "momentum": 0.5}])
def test_training_beats_the_majority(jobs, monkeypatch, options):
    monkeypatch.setattr("secrets.randbits", lambda bits: 0)
    summary = jobs.run(epochs=5, **options)
    assert (
        summary["majority_accuracy"] == jobs.epochs()[-1]["test"]["majority_accuracy"] == pytest.approx(2 / 3)
    )
    assert list(summary["attributes"]) == ["Cloth", "Legs", "Sleeves"]
    assert summary["accuracy"] == pytest.approx(
        np.mean([x["accuracy"] for x in summary["attributes"].values()])
    )
    assert summary["accuracy"] > 0.8
    assert "Train with --attribute" in command("audit", jobs.folder / "run").output


def test_commands_that_need_classes_take_one_attribute(jobs, tmp_path):
    for name in ("distill", "partition"):
        result = command(name, "--data-path", jobs.data, "--out", tmp_path / "refused.json")
        assert result.exit_code == 2
        assert "--attribute NAME, from: Cloth, Legs, Sleeves" in result.output
    flags = ["--data-path", jobs.data, "--attribute", "legs", "--space", "p", "--out", tmp_path / "run"]
    (tmp_path / "replaced").mkdir()
    assert command("distill", *toy.flags(tmp_path / "replaced", space="p"), *flags).exit_code == 0
    assert command("evaluate", tmp_path / "run", "--eval-mode", "ff", "--num-eval", 1).exit_code == 0
    summary = jobs.run("again", data_path=tmp_path / "run", epochs=1)
    assert summary["data"]["classes"] == ["not Legs", "Legs"]
