import threading

import pytest
import torch

import fedglad
from fedglad.core.meter import UNWATCHED
from fedglad.core.records import Record
from fedglad.federation.clients import ClientHalf
from fedglad.federation.loop import quorum
from fedglad.federation.messages import Exchange, Request
from fedglad.federation.methods.fedglad import FedGlad
from tests.fedglad import toy


def crash(upload):
    raise ZeroDivisionError("boom")


def with_weights(change):
    return lambda upload: (
        upload | Record({"weights": {k: change(x) for k, x in upload.parts["weights"].items()}})
    )


FAULTS = {
    "crashed with ZeroDivisionError: boom": crash,
    "NaN or infinite weights": with_weights(lambda x: x * torch.nan),
    "weights should have other names, shapes": with_weights(lambda x: x[:1]),
    "shapes or types": with_weights(lambda x: x.double()),
    "weights are over 30 times as far out": with_weights(lambda x: x * 1e6),
    "unknown labels": lambda upload: upload | Record(values={"labels": [3] * len(upload.values["labels"])}),
    "images should have other": lambda upload: upload | Record(values={"labels": [0]}),
    "exceeds --max-upload 1": lambda upload: upload | Record({"images": {"images": torch.zeros(300_000)}}),
    "does not declare": lambda upload: upload | Record({"targets": {}}),
    "values that are NaN": lambda upload: upload | Record(values={"loss": float("nan")}),
}


def spoil(monkeypatch, fault, clients):
    honest = FedGlad.client

    def client(self, turn):
        upload, state = honest(self, turn)
        return fault(upload) if turn.client in clients else upload, state

    monkeypatch.setattr(FedGlad, "client", client)


@pytest.fixture(scope="module")
def plan():
    return toy.plan(space="p", max_upload=1, server_epochs=0)


@pytest.mark.parametrize("reason", FAULTS)
def test_a_faulty_client_is_named_and_has_no_effect(reason, plan, tmp_path, monkeypatch):
    spoil(monkeypatch, FAULTS[reason], {0})
    (outcome,) = toy.rounds(plan, tmp_path)
    (absence,) = outcome.absences
    assert (absence.name, outcome.clients) == ("client 0", [1])
    assert reason in absence.reason
    survivor = Record.load(tmp_path / "client_00001_round_00001_1.safetensors").section("upload")
    torch.testing.assert_close(outcome.state.weights, survivor.parts["weights"], rtol=0, atol=0)
    assert [origin.client for origin in outcome.state.pool] == [1]


def test_below_the_quorum_the_run_stops_and_can_resume(tmp_path, monkeypatch):
    release = threading.Event()
    with monkeypatch.context() as patch:
        patch.setattr(FedGlad, "client", lambda _, turn: crash(None) if turn.client else release.wait())
        with pytest.raises(
            fedglad.RunError, match=r"(?s)0 answered.*client 0: .*--deadline 0.5 s.*client 1: .*boom"
        ):
            toy.distill(tmp_path, space="p", deadline=0.5)
    release.set()
    result = fedglad.distill(dataset=toy.datasets(), out=tmp_path, resume=True, deadline=600)
    assert result.summary["left_out"] == []


def test_the_summary_and_the_log_name_the_absent(tmp_path, monkeypatch):
    spoil(monkeypatch, crash, {1})
    left_out = toy.distill(tmp_path, space="p", rounds=2, jobs=2).summary["left_out"]
    assert [(absence["round"], absence["client"]) for absence in left_out] == [(1, 1), (2, 1)]
    assert "Round 2: left out client 1" in (tmp_path / "metrics.jsonl").read_text()


def test_the_quorum_rounds_up_but_not_for_floating_point():
    assert [quorum(0.5, 3), quorum(0.07, 100), quorum(0.01, 2), quorum(1, 7)] == [2, 7, 1, 7]


def test_a_private_client_answers_only_what_is_kept():
    half = ClientHalf(toy.plan(method="fedavg", epsilon=10).method)
    request = Request(1, Exchange("gradients", frozenset(), kept=False), Record())
    with pytest.raises(fedglad.InputError, match="cannot be private"):
        half.take_turn(request, 0, None, UNWATCHED, Record())
