"""What a run does with its sets: choosing the best, and the controls."""

import json

import pytest
import torch
import torch.nn.functional as F

import fedglad
from fedglad.config.distill import DistillSettings
from fedglad.core.errors import InputError
from fedglad.core.records import Record
from fedglad.core.seeds import Seed
from fedglad.evaluation.controls import random_real
from fedglad.evaluation.evaluator import Evaluator
from fedglad.events import Measurement, Notice
from fedglad.runs.distill.estimate import earlier_evaluations
from fedglad.runs.folder import RunFolder
from fedglad.runs.report.galleries import Galleries
from fedglad.runs.report.records import RunRecord
from fedglad.training.examples import ImageSet
from fedglad.training.tiles import unpack_tiles
from tests.fedglad import toy
from tests.fedglad.finished import MODEL, evaluate_set


def figures(accuracy, auroc=0.5, recall=(0.5, 0.5, 0.5)):
    return {"accuracy": accuracy, "balanced_accuracy": sum(recall) / 3, "auroc": auroc, "recall": recall}


@pytest.fixture
def jobs(monkeypatch):
    """Takes the place of training. The ConvNet's first three trials have scripted answers."""
    script = [
        {"validation": figures(0.5, 0.9, (0.4, 0.4, 0.4)), "test": figures(0.9)},
        {"validation": figures(0.8, 0.6, (1.0, 1.0, 0.1)), "test": figures(0.1)},
        {"validation": figures(0.6, 0.7, (0.3, 0.3, 0.9)), "test": figures(0.95)},
    ]
    seen = []

    def run_trial(self, job, meter):
        seen.append(job)
        scripted = script and job.values["model"] == MODEL
        return Record(values=script.pop(0) if scripted else {"validation": figures(0), "test": figures(0)})

    monkeypatch.setattr(Evaluator, "run_trial", run_trial)
    return seen


@pytest.mark.parametrize(
    ("options", "best", "trials"),
    [
        ({"eval_it": 1}, 2, 3 * 2 + 2),
        ({"best_by": "AUROC", "wait_eval": True}, 1, 3 + 1 + 2),
        ({"best_by": "recall:2", "wait_eval": True}, 3, 3 + 1 + 2),
    ],
)
def test_the_best_round_is_chosen_on_validation_data(options, best, trials, jobs, tmp_path):
    summary = toy.distill(tmp_path, space="p", rounds=3, eval_mode="S,VGG11-w8", **options).summary
    assert summary["synthetic_set"]["best_round"] == best
    assert summary["evaluation"][MODEL]["synthetic"]["mean"] == [0.9, 0.1, 0.95][best - 1]
    assert torch.equal(
        torch.load(tmp_path / "images_best.pt"), torch.load(tmp_path / f"images_0000{best}.pt")
    )
    assert len(jobs) == trials


def test_a_set_that_stands_for_several_rounds_counts_once_and_keeps_its_latents(jobs, tmp_path, made_from):
    options = toy.options(rounds=11, distil_every=3, eval_it=2, eval_mode="S", nworkers=1, ipc=1)
    described = fedglad.distill(data_path=made_from, out=tmp_path, **options).summary["synthetic_set"]
    record = RunRecord.read(tmp_path, "run")
    assert [event["round"] for event in record.evaluations] == [2, 6, 8, 11]
    assert earlier_evaluations(DistillSettings.resolve(options)) == 3
    assert (described["best_round"], described["rounds"]) == (6, [5])
    assert Galleries.of(record).rounds == [2, 5, 8, 11]
    assert fedglad.export(tmp_path, latents=True)[2].is_file()

    events = []
    evaluate_set(tmp_path, {"best_by": "accuracy"}, test_only=True, listener=events.append)
    assert [event.values["round"] for event in events if isinstance(event, Measurement)] == [2, 5, 8, 11]


def test_a_set_that_is_labelled_anew_is_judged_again(jobs, tmp_path):
    options = {"rounds": 3, "distil_every": 2, "eval_it": 1, "eval_mode": "S", "soft_labels": True}
    assert toy.distill(tmp_path, space="p", **options).summary["synthetic_set"]["best_round"] == 2


def test_a_schedule_that_makes_no_images_is_named_as_the_cause(tmp_path):
    events = []
    toy.distill(tmp_path, space="p", schedule_rounds=2, distil_every=0, listener=events.append)
    (said,) = [event.text for event in events if isinstance(event, Notice) and "No round" in event.text]
    assert "--schedule-rounds" in said


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"best_by": "aurok", "eval_mode": "S"}, "Did you mean auroc"),
        ({"best_by": "recall:cat", "eval_mode": "S"}, "the class 'cat', which the data lacks"),
        ({"best_by": "auroc"}, "needs evaluations"),
    ],
)
def test_a_wrong_figure_is_refused_before_the_run(options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        toy.distill(tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_the_control_has_the_same_class_counts_and_tiles():
    plan = toy.plan(nworkers=1, space="p")
    like = ImageSet(torch.zeros(3, 1, 32, 32), torch.tensor([2, 0, 2]), tiles=4)
    control = random_real(like, plan.source(0), Seed(0))
    real, labels = plan.training_data.batch(torch.arange(120))
    nearest = torch.cdist(*(F.avg_pool2d(x, 2).flatten(1) for x in (unpack_tiles(control.images, 4), real)))
    assert labels[nearest.argmin(1)].tolist() == control.class_ids.tolist() == [0] * 4 + [2] * 8
    assert len(nearest.argmin(1).unique()) == 12


def test_controls_share_the_sets_recipe_and_soft_labels(jobs, tmp_path):
    toy.distill(tmp_path, space="p", tiles=4, soft_labels=True, eval_mode="S", initial_control=True)
    assert [job.parts["set"]["soft_labels"].shape for job in jobs] == [(12, 4, 3)] * 3
    assert all(job.values["recipe"] == jobs[0].values["recipe"] for job in jobs)


def test_a_private_runs_real_controls_are_only_outside_the_guarantee(made):
    folder = made("private").folder
    row = json.loads((RunFolder(folder).outside / "controls.json").read_text())["evaluation"][MODEL]
    assert row["ior"] == row["synthetic"]["mean"] - row["random_real"]["mean"]
    assert row["hlr"] == row["full"]["mean"] - row["synthetic"]["mean"]
    for path in folder.rglob("*"):
        if path.is_file():
            assert not any(
                key in path.read_bytes()
                for key in (b'"random_real"', b'"full"', b'"ior"', b'"lead"', b'"real/')
            ), path
