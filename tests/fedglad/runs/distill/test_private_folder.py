"""All that is inside a private run's folder is covered by its guarantee. The rest lies beside it."""

import json
import shutil

import numpy as np
import pytest

import fedglad
from fedglad.federation.methods.fedavg import FedAvg
from fedglad.federation.methods.fedglad import FedGlad
from tests.fedglad import toy
from tests.fedglad.finished import command
from tests.fedglad.training.tasks.jobs import Jobs
from tests.stored import RELEASES

PRIVATE = {"epsilon": 500, "lot_size": 30, "space": "p"}


def names(folder):
    return {path.name for path in folder.rglob("*")}


def telling(folder, *words):
    """The files that hold any of these words."""
    files = [path for path in folder.rglob("*") if path.is_file()]
    return [path for path in files if any(word.encode() in path.read_bytes() for word in words)]


@pytest.fixture
def unsplit(tmp_path):
    (images, labels), _, _ = toy.arrays()
    np.savez(tmp_path / "own.npz", images=images[:, 0], labels=labels)
    return tmp_path / "own.npz"


def test_what_is_not_noised_lies_beside_the_folder_and_is_the_owners_alone(made):
    run = made("private")
    outside = run.folder.with_name(f"{run.folder.name}.outside-guarantee")
    assert names(outside) >= {"partition.json", "fingerprints.json", "seconds.json", "controls.json"}
    assert outside.stat().st_mode & 0o777 == 0o700
    assert names(run.folder).isdisjoint({*names(outside), "outside-guarantee"})
    assert not telling(run.folder, '"seconds"', '"random_real"', "class_counts")
    assert run.summary["global_accuracy"] > 0  # its test data was supplied apart


def test_an_error_text_stays_outside(tmp_path, monkeypatch):
    honest = FedAvg.client
    monkeypatch.setattr(FedAvg, "client", lambda self, turn: honest(self, turn) if turn.client else {}["Ann"])
    assert toy.distill(tmp_path / "run", method="fedavg", **PRIVATE).summary["left_out"][0]["client"] == 0
    assert telling(tmp_path, "'Ann'") == [tmp_path / "run.outside-guarantee/errors.log"]


def test_scores_on_images_that_were_set_aside_are_not_shared_and_choose_nothing(
    unsplit, tmp_path, monkeypatch
):
    offered, server = [], FedGlad.server
    monkeypatch.setattr(FedGlad, "server", lambda *call: offered.append(call[2].validation) or server(*call))
    options = toy.options(**PRIVATE, data_path=unsplit, rounds=2, eval_mode="S", eval_it=1)
    printed = command(
        "distill", *(f"--{k}={x}" for k, x in options.items()), "--out", run := tmp_path / "run"
    )
    command("export", run)
    full = json.loads((tmp_path / "run.outside-guarantee/full-summary.json").read_text())
    assert f"{full['global_accuracy']:.1%} on test data" in printed
    assert len(full["evaluation"]["ConvNet-w8"]["synthetic"]["recall"]) == 3
    assert (full["synthetic_set"]["best_round"], full["synthetic_set"]["chosen_by"]) == (2, None)
    assert offered == [None, None]
    summary = json.loads((run / "summary.json").read_text())
    assert {value for name, value in summary.items() if "accuracy" in name} == {None}
    assert (run / "report.html").is_file()
    assert not telling(run, 'recall"', 'recall\\"', '"test"', "Global model, validation")


def test_a_private_training_shares_no_times_and_no_scores_on_its_own_images(unsplit, tmp_path):
    jobs = Jobs(tmp_path)
    public, own = jobs.run("public", epsilon=50), jobs.run("own", epsilon=50, data_path=unsplit)
    shared = {name: json.loads((tmp_path / name / "summary.json").read_text()) for name in ("public", "own")}
    assert shared["public"] == public | {"seconds": None, "backward_seconds": None}
    assert (shared["own"]["accuracy"], shared["own"]["validation_accuracy"]) == (None, None)
    assert own["accuracy"] > 0
    assert not telling(tmp_path / "own", '"test"', '"validation"', '"forward"', "fingerprint")
    assert not telling(tmp_path / "public", '"forward"', "fingerprint")


def test_a_new_run_neither_takes_nor_deletes_what_an_earlier_one_left_beside_it(tmp_path):
    (earlier := tmp_path / "run.outside-guarantee").mkdir()
    (earlier / "controls.json").write_text("left behind")
    toy.distill(tmp_path / "run", method="fedavg", **PRIVATE)
    assert telling(tmp_path, "left behind") == [tmp_path / "run.outside-guarantee-earlier/controls.json"]


def test_resuming_moves_it_out_of_a_released_runs_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASES[0], stored := tmp_path / "stored"))
    before = names(stored / "private/outside-guarantee")
    fedglad.distill(out="private", resume=True)
    assert names(stored / "private.outside-guarantee") == before
    assert (stored / "private.outside-guarantee").stat().st_mode & 0o777 == 0o700
    assert "outside-guarantee" not in names(stored / "private")


def test_a_delta_of_one_over_the_examples_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(fedglad.InputError, match=r"below 1 / 120, .* Try --delta 1e-4"):
        toy.distill(tmp_path / "run", delta=1 / 120, **PRIVATE)
    with pytest.raises(fedglad.InputError, match="below 1 / 120"):
        Jobs(tmp_path).run(epsilon=3, delta=0.5)
    assert not (tmp_path / "run").exists()
