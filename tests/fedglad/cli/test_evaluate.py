import json
import pickle
import re
import shutil

import numpy as np
import pytest
import torch

import fedglad
from fedglad.evaluation import recipes
from tests.fedglad import toy
from tests.fedglad.data.making import write
from tests.fedglad.finished import CLASSES, MODEL, command, copy, evaluate_set

BRIEF = [
    "--eval-mode=S",
    "--width=8",
    "--epoch-eval-train=20",
    "--batch-train=16",
    "--device=cpu",
    "--jobs=1",
]


def bare(folder, images, labels):
    torch.save(images, folder / "images_best.pt")
    torch.save(labels, folder / "labels_best.pt")
    return folder


@pytest.mark.parametrize("kind", ["plain", "soft"])
def test_a_run_replays_to_the_same_numbers_though_the_defaults_change(kind, made, tmp_path, monkeypatch):
    run = made(kind)
    monkeypatch.setitem(recipes.QUICK, "ConvNet", (1, 1e-9))
    printed = command("evaluate", run.folder, "--out", tmp_path / "new/again.json")
    assert json.loads((tmp_path / "new/again.json").read_text())["evaluation"] == run.summary["evaluation"]
    assert all(words in printed for words in ("IOR", "Balanced accuracy", "AUROC", "batches of 16", *CLASSES))
    assert ("±" in printed) == (kind == "plain")  # which has two runs


def test_an_export_and_bare_tensors_score_as_their_run(made, made_from, tmp_path):
    run = made("plain")
    fedglad.export(run.folder, tmp_path / "set.safetensors", normalised=True)
    bare(tmp_path, torch.load(run.folder / "images_best.pt"), run.labels)
    for path, flags in (
        (tmp_path / "set.safetensors", ["--num-eval=1"]),
        (tmp_path / "images_best.pt", [*BRIEF, "--dsa-strategy", toy.SMALL["dsa_strategy"]]),
    ):
        command(
            "evaluate", path, "--data-path", made_from, *flags, "--test-only", "--out", tmp_path / "e.json"
        )
        row = json.loads((tmp_path / "e.json").read_text())["evaluation"][MODEL]
        assert row["synthetic"]["mean"] == run.summary["evaluation"][MODEL]["synthetic"]["accuracies"][0]
        assert "random_real" not in row


def test_pngs_train_to_within_half_a_point_of_the_tensors(made, made_from, tmp_path):
    run = made("plain")
    fedglad.export(run.folder, tmp_path / "png", format="png")
    row = evaluate_set(tmp_path / "png", {"data_path": made_from}, test_only=True)["evaluation"][MODEL]
    tensors = run.summary["evaluation"][MODEL]["synthetic"]["mean"]
    assert tensors > 0.85
    assert row["synthetic"]["mean"] == pytest.approx(tensors, abs=0.005)


def test_useless_images_are_said_to_lose(made_from, tmp_path):
    bare(
        tmp_path, torch.randn(12, 1, 32, 32, generator=torch.Generator().manual_seed(0)), torch.arange(12) % 3
    )
    printed = command("evaluate", tmp_path, "--data-path", made_from, *BRIEF)
    assert re.search(f"The synthetic set loses to .* on {MODEL}.", printed)


def test_hlr_and_a_lost_teacher_compare_hard_labels(made, made_from, tmp_path):
    fedglad.export(made("soft").folder, tmp_path / "set.npz")
    given = {"data_path": made_from, "full_control": True}
    row = evaluate_set(tmp_path / "set.npz", given)["evaluation"][MODEL]
    hard = evaluate_set(made("soft").folder, {}, hard_labels=True, test_only=True)["evaluation"][MODEL][
        "synthetic"
    ]
    assert row["hard_labels"] == hard != row["synthetic"]
    assert row["hlr"] == row["full"]["mean"] - hard["mean"]
    assert row["ior"] == hard["mean"] - row["random_real"]["mean"]


def test_classes_match_by_name_and_the_test_data_may_lack_one(made, made_from, tmp_path):
    run = made("plain")
    folder = copy(run, tmp_path / "run", data=run.summary["data"] | {"classes": ["c", "b", "a"]})
    with np.load(made_from) as arrays:
        pairs = enumerate(zip(arrays["x_val"], arrays["y_val"], strict=True))
        files = {f"{'CBA'[label]}/{row}.png": image[0] for row, (image, label) in pairs if label != 1}
    given = {"data_path": write(tmp_path / "test", files), "num_eval": 1}
    first, absent, last = evaluate_set(folder, given, test_only=True)["evaluation"][MODEL]["synthetic"][
        "recall"
    ]
    assert absent is None
    assert min(first, last) > 0.7


def test_a_finished_runs_best_round_can_be_chosen_again(made):
    folder, given = made("plain").folder, {"num_eval": 1, "epoch_eval_train": 2}
    rounds = [evaluate_set(folder, given, round=number, test_only=True) for number in (1, 2)]
    merits = [one["evaluation"][MODEL]["synthetic"]["validation_mean"] for one in rounds]
    chosen = evaluate_set(folder, given | {"best_by": "accuracy"}, test_only=True)
    assert chosen["evaluation"] == rounds[merits[1] >= merits[0]]["evaluation"]


def test_a_private_sets_controls_are_saved_outside_the_guarantee(made, tmp_path):
    folder = copy(made("private"), tmp_path / "run")
    printed = command(
        "evaluate", folder, "--no-full-control", "--epoch-eval-train=1", "--out", tmp_path / "e.json"
    )
    assert "outside its guarantee" in printed
    covered = json.loads((tmp_path / "e.json").read_text())
    assert covered["privacy"] == made("private").summary["privacy"]
    assert covered["evaluation"][MODEL].keys() == {"synthetic", "figure", "norm", "recipe"}
    assert "random_real" in (tmp_path / "run.outside-guarantee/evaluation-e.json").read_text()


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (torch.zeros(3, 3, 32, 32), torch.arange(3), "32 px and of 3 channels"),
        (torch.zeros(3, 32, 32), torch.arange(3), "should be N×C×H×W"),
        (torch.zeros(3, 1, 32, 32), torch.arange(2), "3 images, and labels of shape (2,)"),
        (torch.zeros(3, 1, 32, 32), torch.tensor([0, 1, 7]), "do not fit the 3 classes"),
        (torch.zeros(3, 1, 32, 32), torch.tensor([0, 1, 1.5]), "not whole numbers"),
        (torch.full((3, 1, 32, 32), torch.nan), torch.arange(3), "NaN"),
    ],
)
def test_wrong_tensors_are_explained(images, labels, message, made_from, tmp_path):
    assert message in command("evaluate", bare(tmp_path, images, labels), "--data-path", made_from, status=2)


def test_nothing_in_a_tensor_file_runs(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    bare(tmp_path, torch.zeros(1), torch.zeros(1))
    (tmp_path / "images_best.pt").write_bytes(pickle.dumps(Payload(), protocol=2))
    assert "without running code" in command("evaluate", tmp_path, status=2)
    assert not (tmp_path / "ran").exists()


def test_other_mistakes_get_one_message(made, tmp_path):
    run, export = made("plain").folder, tmp_path / "set.npz"
    fedglad.export(run, export)
    plugged = shutil.copytree(run, tmp_path / "plugged") / "config.toml"
    plugged.write_text(plugged.read_text().replace('eval_mode = "S"', 'eval_mode = "some.module:Net"'))
    for arguments, message in (
        ([tmp_path / "absent"], "does not exist"),
        ([made("fedavg").folder], "no synthetic images"),
        ([export], "Name the data with --data-path"),
        ([export, "--round=1"], "Only a run's folder has rounds"),
        ([run, "--round=9"], "from 1 to 2"),
        ([run, "--round=1", "--best-by=auroc"], "no --round"),
        ([run, "--eval-mode=none"], "nothing to evaluate"),
        ([run, "--out", run / "summary.json"], "is not an earlier output"),
        ([plugged.parent], "--plugin some.module:Net"),
    ):
        assert message in " ".join(command("evaluate", *arguments, status=2).split())
