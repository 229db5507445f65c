"""The other commands as functions, on data in memory."""

from pathlib import Path

import numpy as np
import pytest
import torch

import fedglad
from fedglad.audits import run as audits
from fedglad.evaluation.evaluator import Evaluator
from fedglad.events import Notice, Progress
from tests.fedglad import toy

CLASSES = ["<b>trouser", "pullover", "trainer"]
TRAINING = {"width": 8, "epochs": 2, "batch_size": 32, "device": "cpu"}


@pytest.fixture
def data(outside):
    return {"dataset": tuple(toy.arrays()), "classes": CLASSES}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    options = toy.applying(toy.options(space="p", eval_mode="S"))
    return fedglad.distill(
        dataset=tuple(toy.arrays()), classes=CLASSES, out=tmp_path_factory.mktemp("run"), **options
    )


def accuracy(model):
    images, labels = toy.arrays()[2]
    return int((model(images / 255).argmax(1) == labels).sum()) / len(labels)


def test_arrays_give_what_a_dataset_gives_and_an_estimate_changes_nothing(run, tmp_path):
    same = toy.distill(tmp_path, space="p", eval_mode="S", listener=(said := []).append)
    assert torch.equal(same.images, run.images)
    assert same.tables == run.tables
    assert any("\nUpload " in event.text for event in said if isinstance(event, Notice))
    assert "Upload " not in (tmp_path / "metrics.jsonl").read_text()
    assert accuracy(run.model) == run.summary["global_accuracy"]


def test_a_run_is_evaluated_and_audited_on_its_data_given_again(run, data):
    assert fedglad.evaluate(run, **data).tables["evaluation"] == run.tables["evaluation"]
    audit = fedglad.audit(run, **data, examples=4, out="audit")
    assert [row["of"] for row in audit.tables["membership"]] == ["synthetic_set", "model"]
    assert "<img" in audit._repr_html_()
    assert "&lt;b&gt;trouser" in fedglad.report(run, out="page.html").read_text(encoding="utf-8")
    with pytest.raises(fedglad.InputError, match="give it again"):
        fedglad.evaluate(run)
    with pytest.raises(fedglad.InputError, match="not the data"):
        fedglad.audit(run, dataset=tuple(toy.arrays(41)), out="other")


def test_an_evaluation_continues_where_it_stopped_but_only_on_the_same_data(run, data, monkeypatch):
    trials, run_trial = [], Evaluator.run_trial

    def counted(*arguments):
        trials.append(None)
        if len(trials) in (2, 4):
            raise KeyboardInterrupt
        return run_trial(*arguments)

    monkeypatch.setattr(Evaluator, "run_trial", counted)
    for given in (data, data | {"dataset": tuple(toy.arrays(41))}):
        with pytest.raises(KeyboardInterrupt):
            fedglad.evaluate(run, **given, out="scores.json")
    assert fedglad.evaluate(run, **data, out="scores.json").tables["evaluation"] == run.tables["evaluation"]
    assert len(trials) == 5
    assert [path.name for path in Path().iterdir()] == ["scores.json"]


def test_an_audit_continues_from_its_finished_parts_but_only_with_the_same_settings(run, data, monkeypatch):
    def audit(out, **options):
        fedglad.audit(run, **data, **{"examples": 4, "order": 2} | options, out=out)
        return {path.name: path.read_bytes() for path in Path(out).iterdir()}

    def stop(*_):
        raise KeyboardInterrupt

    unbroken = audit("unbroken")
    with monkeypatch.context() as patch:
        patch.setattr(audits, "audit_model", stop)
        for examples in (3, 4):
            with pytest.raises(KeyboardInterrupt):
                audit("stopped", examples=examples)
    monkeypatch.setattr(audits, "audit_set", stop)
    monkeypatch.setattr(audits.GradientAudit, "_measure", stop)
    said = []
    assert audit("stopped", listener=said.append) == unbroken
    estimate, resuming = (event.text for event in said if "Estim" in str(event) or "Resum" in str(event))
    assert "the set" in estimate and resuming == "Resuming stopped: 2 parts are done."


def test_a_training_gives_its_model_when_it_finishes_and_after(run, data):
    trained = fedglad.train(**data, **TRAINING, out="run")
    again = fedglad.train(**data, out="run", resume=True)
    assert accuracy(trained.model) == accuracy(again.model) == trained.summary["accuracy"]
    assert [row["step"] for row in again.tables["epochs"]] == [4, 8]
    assert fedglad.train(**data, **TRAINING, synthetic=run).summary["data"]["examples"] == len(run.labels)


def test_a_dry_run_writes_nothing_and_enters_no_ledger(run, data):
    training = fedglad.train(**data, **TRAINING, epsilon=50, blocks=2, ledgers="ledgers", dry_run=True)
    assert {"setting": "epochs", "value": 2, "origin": "given"} in training.tables["settings"]
    assert training.summary["estimate"]["seconds"]["training"] > 0
    assert fedglad.evaluate(run, **data, out="scores.json", dry_run=True).tables["evaluation"] == []
    assert fedglad.audit(run, **data, out="audit", dry_run=True).summary["checkpoints"] == [1]
    assert fedglad.partition(**data, out="partition.json", dry_run=True).files == []
    cells = fedglad.sweep(**data, method="fedavg", beta=np.array([1, 2]), seed=range(3), dry_run=True)
    assert [row["finished"] for row in cells.tables["cells"]] == [False] * 6
    one = fedglad.distill(**data, method="fedavg", dry_run=True).summary["estimate"]
    assert cells.summary["estimate"]["upload_bytes"] == 6 * one["upload_bytes"]
    assert fedglad.export(run, "set.npz", dry_run=True) == [Path("set.npz"), Path("set.json")]
    assert fedglad.export(run, "set", format="png", dry_run=True)[0] == Path("set")
    assert fedglad.report(run, out="page.html", dry_run=True) == Path("page.html")
    assert not list(Path().iterdir())


def test_an_evaluation_and_a_resumed_training_say_what_they_will_cost(run, data):
    def stop(event):
        if isinstance(event, Progress) and event.task == "Training" and event.done == 5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fedglad.train(**data, **TRAINING, out="run", listener=stop)
    events = []
    fedglad.train(**data, out="run", resume=True, listener=events.append)
    fedglad.evaluate(run, **data, dry_run=True, listener=events.append)
    assert sum(isinstance(x, Notice) and x.text.startswith("Estimates") for x in events) == 2


def test_a_tilde_is_the_home_folder_in_every_path_unless_it_is_no_users(data, monkeypatch, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(home))
    (home / "short.toml").write_text("epochs = 1\nwidth = 8")
    assert fedglad.train(**data, config="~/short.toml", out="~/run").folder == home / "run"
    assert fedglad.train(**data, out="~/run", resume=True).summary["steps"] == 1
    assert not list(Path().iterdir())
    with pytest.raises(fedglad.InputError, match="is not a run's folder"):
        fedglad.export("~no-such-user")


def test_a_partition_counts_each_clients_classes(data):
    result, labels = fedglad.partition(**data, nworkers=3), toy.arrays()[0][1]
    counted = [labels[rows].bincount(minlength=3).tolist() for rows in result.summary["clients"]]
    assert result.tables["class_counts"] == [dict(zip(CLASSES, row, strict=True)) for row in counted]
    assert "<b>" not in result._repr_html_()


def test_a_sweeps_cell_is_the_run_that_distill_makes(data):
    options = data | toy.applying(toy.options(method="fedavg"))
    swept, alone = fedglad.sweep(**options, parallel=1), fedglad.distill(**options)
    (row,) = swept.tables["runs"]
    last = "checkpoints/server_round_00001.safetensors"
    assert (swept.folder / row["folder"] / last).read_bytes() == (alone.folder / last).read_bytes()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run: fedglad.distill(classes=["a", "b"]), "given in memory"),
        (lambda run: fedglad.evaluate(run, rounds=3), "no effect on an evaluation"),
        (lambda run: fedglad.export(run, format="zip"), "no format called"),
        (lambda run: fedglad.sweep(parallel=0), "parallel"),
        (lambda run: fedglad.train(out=run, resume=True), "is a distillation"),
    ],
)
def test_a_wrong_call_is_explained(call, message, run, outside):
    with pytest.raises(fedglad.InputError, match=message):
        call(run)
