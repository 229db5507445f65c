"""What a private run writes where, and what becomes of its budget when it is interrupted."""

import json

import pytest

import fedglad
from fedglad.federation.methods.fedavg import FedAvg
from fedglad.privacy.ledger import Ledger
from tests.fedglad import toy

PRIVATE = {"epsilon": 50, "lot_size": 30}


def steps_charged(folder):
    ledgers = sorted(folder.glob("ledgers/*.json"))
    return [Ledger(path).history()["run"]["weights"].count for path in ledgers]


def fail_after_training(monkeypatch, error, number, client):
    honest = FedAvg.client

    def failing(self, turn):
        answer = honest(self, turn)
        if (turn.request.round, turn.client) == (number, client):
            raise error
        return answer

    monkeypatch.setattr(FedAvg, "client", failing)


def test_lost_work_stays_paid_for(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        fail_after_training(patch, KeyboardInterrupt, 1, 1)
        with pytest.raises(KeyboardInterrupt):
            toy.distill(tmp_path, method="fedavg", rounds=2, **PRIVATE)
    one_round = steps_charged(tmp_path)
    assert min(one_round) > 0

    def resume(**options):
        return fedglad.distill(dataset=toy.datasets(), out=tmp_path, resume=True, **options)

    with pytest.raises(fedglad.InputError, match="--rounds cannot change"):
        resume(rounds=3)
    (tmp_path / "ledgers").rename(tmp_path / "aside")
    with pytest.raises(fedglad.InputError, match=r"ledger .* is missing"):
        resume()
    for ledger in tmp_path.glob("aside/*.json"):
        ledger.rename(tmp_path / "ledgers" / ledger.name)

    summary = resume().summary
    (absence,) = summary["left_out"]
    assert (absence["round"], absence["client"]) == (2, 1)
    assert "budget is spent" in absence["reason"]
    assert steps_charged(tmp_path) == [2 * steps for steps in one_round]
    assert json.loads((tmp_path / "summary.json").read_text())["privacy"]["epsilon"] <= 50
