import json

import pytest

import fedglad
from fedglad.config.distill import DistillSettings
from fedglad.core.errors import InputError
from fedglad.events import Notice
from fedglad.federation.clients import ClientHalf
from fedglad.runs import model_check
from fedglad.runs.distill.plan import make_plan
from fedglad.training.trainer import Trainer
from tests.fedglad import finished, toy
from tests.fedglad.finished import evaluate_set
from tests.fedglad.runs.distill.test_resume import content, resume, stop_at

pytestmark = pytest.mark.usefixtures("narrow_layers_sliced")

EVERYWHERE = {
    "space": "p",
    "rounds": 3,
    "eval_mode": "S",
    "keep": 0.8,
    "schedule": "linear",
    "sparse_channels": "random",
    "sparse_in": ("clients", "server", "evaluation"),
}


def logged(folder, event):
    events = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return [one["keep"] for one in events if one["event"] == event]


@pytest.fixture
def steps(monkeypatch):
    """Each training's kept fractions, as its steps take them."""
    backward, seen = Trainer.backward, {}

    def watched(trainer, keep, draws):
        if len(trainer.examples) > model_check.EXAMPLES:
            seen.setdefault(trainer, set()).add(round(keep, 6))
        return backward(trainer, keep, draws)

    monkeypatch.setattr(Trainer, "backward", watched)
    return seen.values()


def test_a_run_says_when_its_model_has_no_convolutions():
    events = []
    make_plan(
        DistillSettings.resolve(toy.options(model="FF", keep=0.5)),
        events.append,
        toy.PythonData(toy.datasets()),
    )
    assert any("has no convolutions" in event.text for event in events if isinstance(event, Notice))


def test_epochs_count_across_rounds_and_a_resume_changes_nothing(tmp_path, monkeypatch, steps):
    whole = toy.distill(tmp_path / "whole", **EVERYWHERE).folder
    # Two clients and the server in each round; then the set and its control, for two epochs each.
    assert list(steps) == [{0.8}] * 3 + [{0.5}] * 3 + [{0.2}] * 3 + [{0.8, 0.2}] * 2
    for kept, wanted in zip(logged(whole, "round"), (0.8, 0.5, 0.2), strict=True):
        assert kept == pytest.approx({"clients": wanted, "server": wanted})
    assert logged(whole, "evaluation") == pytest.approx([0.5, 0.5])

    stop_at(monkeypatch, ClientHalf, "take_turn", 4)
    with pytest.raises(KeyboardInterrupt):
        toy.distill(tmp_path / "stopped", **EVERYWHERE)
    resume(tmp_path / "stopped")
    assert content(tmp_path / "stopped") == content(whole)


def test_private_clients_take_sparse_steps(tmp_path, steps):
    toy.distill(tmp_path, method="fedavg", epsilon=200, lot_size=30, keep=0.5, sparse_channels="random")
    assert list(steps) == [{0.5}] * 2
    assert logged(tmp_path, "round") == [{"clients": 0.5}]


@pytest.mark.parametrize(
    "options",
    [
        {"interleave": True},
        {"sparse_warmup": 1},
        {"method": "feddm", "sparse_in": "clients"},
        {"method": "fedavg", "sparse_in": "server"},
        {"sparse_in": "evaluation"},
    ],
)
def test_a_schedule_that_nothing_would_reach_is_refused(tmp_path, options):
    with pytest.raises(InputError, match="No epoch would be sparse"):
        toy.distill(tmp_path / "run", keep=0.5, **options)
    assert not (tmp_path / "run").exists()


def test_evaluate(made_from, tmp_path, steps):
    options = toy.options(space="p", eval_mode="S", keep=0.5, sparse_in="evaluation")
    run = fedglad.distill(data_path=made_from, out=tmp_path, **options)
    assert list(steps) == [{1}] * 3 + [{0.5}] * 2
    assert evaluate_set(tmp_path, {})["evaluation"] == run.summary["evaluation"]
    printed = finished.command("evaluate", tmp_path, "--keep", 0.25, "--interleave")
    assert "sparse backpropagation (--keep 0.25 --interleave)" in printed
    assert list(steps)[-2:] == [{1, 0.25}] * 2
