"""However a private run is interrupted, it finishes within its ε, and releases nothing twice."""

import itertools
from collections import Counter

import pytest
import torch

import fedglad
from fedglad.core.records import Record
from fedglad.distillation import inversion
from fedglad.federation import private
from fedglad.federation.methods.fedavg import FedAvg
from fedglad.privacy.journal import Journal, TurnReleases
from fedglad.privacy.ledger import Account, BudgetExhausted, Ledger
from fedglad.privacy.mechanism import Mechanism
from fedglad.privacy.secret import Secret
from tests.fedglad import toy

PRIVATE = {"epsilon": 500, "lot_size": 30, "space": "p", "rounds": 2, "distil_every": 0, "targets": 2}


def resume(folder, **options):
    return fedglad.distill(dataset=toy.datasets(), out=folder, resume=True, **options)


def accounts(folder):
    return [Ledger(path).account("run") for path in sorted(folder.glob("ledgers/*.json"))]


def interrupt(monkeypatch, owner, name, calls):
    """Stop these calls of a method, counted from 1, just before they return."""
    original, numbers = getattr(owner, name), itertools.count(1)

    def stopping(*arguments):
        result = original(*arguments)
        if next(numbers) in calls:
            raise KeyboardInterrupt
        return result

    monkeypatch.setattr(owner, name, stopping)


def test_interruptions_at_every_stage_of_a_release_cost_nothing(tmp_path, monkeypatch):
    used, once = {}, TurnReleases.once

    def watched(self, name, times, measure):
        result = once(self, name, times, measure)
        used[Record({name: result}).digest()] = {name: times}
        return result

    monkeypatch.setattr(TurnReleases, "once", watched)
    interrupt(monkeypatch, Account, "charge", {1, 2, 9})
    interrupt(monkeypatch, Secret, "noised", {1, 40})
    interrupt(monkeypatch, Record, "save", {1, 8})
    interrupt(monkeypatch, Journal, "end", {2, 11})
    stops = 0
    while not (tmp_path / "summary.json").exists():
        try:
            summary = toy.distill(tmp_path, resume=True, **PRIVATE).summary
        except KeyboardInterrupt:
            stops += 1
    assert stops == 9
    assert (summary["left_out"], summary["synthetic_images"]) == ([], 12)
    assert 490 < summary["privacy"]["epsilon"] <= 500
    assert all(account.spent() == account.declared() for account in accounts(tmp_path))
    paid = (Counter({name: one.count for name, one in each.spent().items()}) for each in accounts(tmp_path))
    assert sum(map(Counter, used.values()), Counter()) == sum(paid, Counter())


class ByValue(Secret):
    """The same sum always gets the same noise, so that an unbroken run can be compared with."""

    def noised(self, total, deviation):
        return total + deviation * torch.randn(total.shape, generator=torch.Generator().manual_seed(0))


def test_one_shot_resumes_to_the_same_set_and_waits_for_a_client_that_dropped_out(tmp_path, monkeypatch):
    def run(name):
        brief = {"epsilon": 500, "nworkers": 2, "beta": 5, "ipc": 1, "iterations": 2, "eval_mode": "none"}
        return resume(tmp_path / name, jobs=1, quorum=1, **brief)

    monkeypatch.setattr(private, "Secret", ByValue)
    unbroken, noised, calls = run("unbroken"), ByValue.noised, itertools.count(1)
    monkeypatch.setattr(ByValue, "noised", lambda *given: 1 / 0 if next(calls) == 9 else noised(*given))
    interrupt(monkeypatch, Journal, "end", {3})
    interrupt(monkeypatch, inversion, "fit", {1})
    for stop in (KeyboardInterrupt, fedglad.RunError, KeyboardInterrupt):
        with pytest.raises(stop):
            run("broken")
    resumed = run("broken")
    assert resumed.images.equal(unbroken.images) and len(resumed.images) == 3
    assert resumed.summary["privacy"] == unbroken.summary["privacy"]
    assert next(calls) == 2 * 6 + 2  # each release once, and the attempt that crashed


@pytest.mark.parametrize(("options", "images", "absent"), [({}, 12, 0), ({"method": "fedavg"}, 0, 2)])
def test_a_run_whose_budget_for_training_is_gone_finishes(options, images, absent, tmp_path, monkeypatch):
    """As release 0.1.0 left a run that was stopped in round 1."""
    with monkeypatch.context() as patch:
        interrupt(patch, Account, "charge", {1})
        with pytest.raises(KeyboardInterrupt):
            toy.distill(tmp_path, **PRIVATE | options)
    for account in accounts(tmp_path):
        account.charge("weights", account.declared()["weights"].count // 2)
    summary = resume(tmp_path).summary
    assert (summary["synthetic_images"], len(summary["left_out"])) == (images, absent)
    assert summary["privacy"]["epsilon"] <= 500


def test_the_reported_epsilon_does_not_follow_the_noised_counts(tmp_path):
    summary = toy.distill(tmp_path, **PRIVATE | {"epsilon": 1, "nworkers": 1, "rounds": 1}).summary
    assert summary["synthetic_images"] == 0  # no class rose above the noise, so nothing else was measured
    assert 0.98 < summary["privacy"]["epsilon"] <= 1


def test_a_release_that_was_used_or_failed_is_paid_for_again(tmp_path):
    account = Ledger(tmp_path / "ledger.json").declare("run", {"counts": Mechanism(1.0, 1.0, 3)})

    def release(measure=lambda paid: {"x": Secret().noised(toy.arrays()[0][1].double(), 1.0)}):
        releases = TurnReleases(Journal(account, tmp_path / "releases"), "request", Secret())
        return releases.once("counts", 1, measure)["x"]

    def diverge(paid):
        raise fedglad.RunError("diverged")

    with pytest.raises(fedglad.RunError, match="diverged"):
        release(diverge)
    first = release()
    assert (release().equal(first), account.spent()["counts"].count) == (True, 2)
    next(tmp_path.glob("releases/*")).unlink()
    assert (release().equal(first), account.spent()["counts"].count) == (False, 3)
    next(tmp_path.glob("releases/*")).unlink()
    with pytest.raises(BudgetExhausted):
        release()


def test_resuming_needs_the_same_rounds_the_ledgers_and_the_fingerprints(tmp_path, monkeypatch):
    interrupt(monkeypatch, FedAvg, "client", {1})
    with pytest.raises(KeyboardInterrupt):
        toy.distill(run := tmp_path / "run", method="fedavg", **PRIVATE)
    with pytest.raises(fedglad.InputError, match="--rounds cannot change"):
        resume(run, rounds=3)
    (run / "ledgers").rename(tmp_path / "aside")
    with pytest.raises(fedglad.InputError, match=r"ledger .* is missing"):
        resume(run)
    with pytest.raises(fedglad.InputError, match="folders move together"):
        resume(run.rename(tmp_path / "moved"))
