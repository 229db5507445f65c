import json
from pathlib import Path

import pytest
import torch

from fedglad.core.errors import InputError
from tests.fedglad import manual, toy
from tests.fedglad.finished import command


class Untrainable(torch.nn.Sequential):
    """Its forward pass is sound, but overwrites what the backward pass needs."""

    def __init__(self, shape, classes):
        layers = torch.nn.Linear(1024, 4), torch.nn.Sigmoid(), torch.nn.ReLU(inplace=True)
        super().__init__(torch.nn.Flatten(), *layers, torch.nn.Linear(4, classes))


@pytest.mark.parametrize("choice", [{"model": Untrainable}, {"eval_mode": f"S,{__name__}:Untrainable"}])
def test_a_model_that_cannot_learn_is_refused_before_round_1(choice, tmp_path):
    with pytest.raises(InputError, match=r"Untrainable cannot take a training step.*inplace"):
        toy.distill(tmp_path / "run", width=None, **choice)
    assert not (tmp_path / "run").exists()


def test_the_manuals_model_and_torchvisions_are_judged_by_the_default_recipe(outside, tmp_path):
    outside("mine", manual.example("mine.py"))
    own = {"space": "p", "width": None, "model": "mine:TwoLayers", "epoch_eval_train": None}
    command("distill", *toy.flags(tmp_path, eval_mode="S", **own), "--out", "run")
    [row] = json.loads(Path("run/summary.json").read_text())["evaluation"].values()
    assert (row["recipe"]["optimizer"], row["recipe"]["epochs"]) == ("adam", 500)

    command("export", "run", "--out", "set.npz")
    flags = ["--data-path", "toy.npz", "--plugin", "mine:TwoLayers", "--epoch-eval-train", 1]
    assert "torchvision.squeezenet1_1" in command(
        "evaluate", "set.npz", *flags, "--eval-mode", "squeezenet1_1"
    )


def test_a_wrong_back_end_is_not_blamed_on_the_model(monkeypatch):
    monkeypatch.setenv("STYLEGAN_XL_BACKEND", "fast")
    with pytest.raises(RuntimeError, match=r"^STYLEGAN_XL_BACKEND=fast"):
        toy.plan(method="fedavg")
