import numpy as np
import pytest

from fedglad.core.errors import InputError
from fedglad.privacy.ledger import Account, BudgetExhausted, Ledger
from fedglad.privacy.secret import Secret
from tests.fedglad.privacy.reference import independent_epsilon
from tests.fedglad.training.tasks.jobs import Jobs, Killed


@pytest.fixture
def jobs(tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_data_dir", lambda name: tmp_path / "home")
    return Jobs(tmp_path)


def triple(summary):
    return tuple(summary["privacy"]["mechanism"].values())


def charged(run):
    ((spent,),) = (
        mechanisms.values() for mechanisms in Ledger(run / "ledgers" / "run.json").history().values()
    )
    return spent.count


def test_a_private_run_learns_spends_its_budget_and_keeps_its_loss(jobs, tmp_path, monkeypatch):
    monkeypatch.setattr("secrets.randbits", lambda bits: 0)
    summary = jobs.run(epsilon=30, epochs=5, lr=0.3, momentum=0.5, norm="batch")
    assert "Replaced 3 batch norms" in jobs.notices
    assert summary["accuracy"] > 0.6
    assert triple(summary)[::2] == (32 / 120, charged(tmp_path / "run"))
    assert 29 < independent_epsilon([triple(summary)], 1e-5) <= summary["privacy"]["epsilon"] <= 30
    assert [line["loss"] for line in jobs.epochs()] == [None] * 5
    kept = jobs.checkpoints().whole(8).values
    assert (kept["accountant"], list(kept["means"])) == ([summary["privacy"]["mechanism"] | {"count": 8}], [])
    assert not (tmp_path / "home").exists()


def test_one_seed_gives_other_lots_and_other_noise(jobs, monkeypatch):
    lots, draw = [], Secret.lot
    monkeypatch.setattr(Secret, "lot", lambda *given: lots.append(lot := draw(*given)) or lot)
    jobs.run("first", epsilon=3), jobs.run("second", epsilon=3)
    assert len({tuple(lot.tolist()) for lot in lots}) == 16
    assert (jobs.weights("first") != jobs.weights("second")).float().mean() > 0.99


def test_empty_lots_are_paid_for_and_add_noise(jobs, tmp_path, monkeypatch):
    draw = Secret.lot
    monkeypatch.setattr(Secret, "lot", lambda *given: draw(*given)[:0])
    jobs.run(epsilon=3)
    first, last = (jobs.checkpoints().whole(n).parts["model"] for n in (0, 8))
    assert charged(tmp_path / "run") == 8
    assert not any(first[name].equal(last[name]) for name in first)


def test_a_stopped_run_loses_nothing_and_a_killed_one_is_not_refunded(jobs, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        jobs.run(epsilon=3, stop_at=2)
    with pytest.raises(Killed):
        jobs.run(resume=True, kill_at=7)
    assert ("lost" in jobs.notices, charged(tmp_path / "run")) == (False, 7)
    summary = jobs.run(resume=True, max_physical_batch_size=5)
    assert (summary["privacy"]["lost_steps"], charged(tmp_path / "run")) == (3, 8)
    assert independent_epsilon([triple(summary)], 1e-5) <= summary["privacy"]["epsilon"] <= 3


def test_a_run_does_not_continue_without_its_latest_ledger(jobs, tmp_path):
    ledger = tmp_path / "run" / "ledgers" / "run.json"
    with pytest.raises(KeyboardInterrupt):
        jobs.run(epsilon=3, stop_at=1)
    older = ledger.read_text()
    with pytest.raises(KeyboardInterrupt):
        jobs.run(resume=True, stop_at=3)
    for content, message in ((older, "older copy"), (older[:50], "damaged")):
        ledger.write_text(content)
        with pytest.raises(InputError, match=message):
            jobs.run(resume=True)
    ledger.unlink()
    with pytest.raises(InputError, match="missing"):
        jobs.run(resume=True)


def test_jobs_add_up_on_the_blocks_that_they_share(jobs):
    first = jobs.run("first", epsilon=2, blocks=3, use_blocks=[0, 1])
    second = jobs.run("second", epsilon=3, blocks=3, use_blocks=[1, 2], seed=1)
    shared, alone = (block["epsilon"] for block in second["privacy"]["blocks"])
    assert (triple(first)[0], alone) == (32 / 80, second["privacy"]["epsilon"])
    assert shared == pytest.approx(independent_epsilon([triple(first), triple(second)], 1e-5), rel=0.03)
    with pytest.raises(InputError, match="would overlap"):
        jobs.run("third", epsilon=2, blocks=4)


def test_a_job_that_would_pass_a_ceiling_never_starts(jobs, tmp_path):
    jobs.run("first", epsilon=2, blocks=2, use_blocks=[0], ceiling=2.8)
    with pytest.raises(BudgetExhausted, match=r"ceiling of 2\.8"):
        jobs.run("second", epsilon=2, blocks=2)
    assert not (tmp_path / "second").exists()
    assert jobs.run("third", epsilon=2, blocks=2, use_blocks=[1])["privacy"]["blocks"][0]["epsilon"] <= 2


@pytest.mark.parametrize("options", [{"reduction": "mean"}, {"batches": "shuffled"}, {"remove_points": [4]}])
def test_research_settings_are_marked_and_claim_no_epsilon(jobs, options):
    privacy = jobs.run(epsilon=3, blocks=2, **options)["privacy"]
    assert (privacy["guarantee"], privacy["epsilon"], privacy["blocks"]) == (False, None, [])
    assert [line["epsilon"] for line in jobs.epochs()] == [None, None]
    assert "NO guarantee" in jobs.notices


def test_nan_pixels_are_refused_before_any_budget_is_spent(jobs, tmp_path):
    arrays = {name: x / 255 if name[0] == "x" else x for name, x in np.load(jobs.data).items()}
    arrays["x_train"][5, 3, 3] = np.nan
    np.savez(jobs.data, **arrays)
    with pytest.raises(InputError, match="NaN"):
        jobs.run(epsilon=3)
    assert not (tmp_path / "run").exists()


def test_a_range_that_follows_the_data_must_be_stated(jobs):
    np.savez(jobs.data, **{name: x - 75.5 if name[0] == "x" else x for name, x in np.load(jobs.data).items()})
    with pytest.raises(InputError, match="--window"):
        jobs.run(epsilon=3)
    assert "-80 as black" in jobs.run(epsilon=3, window=(-80, 180))["data"]["preprocessing"]


def test_a_death_between_two_ledgers_does_not_bar_later_resumes(jobs, tmp_path, monkeypatch):
    charge = Account.charge

    def dying(account, *given):
        if account.ledger.path.name == "run.json":
            raise Killed
        return charge(account, *given)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Account, "charge", dying)
        jobs.run(epsilon=3, blocks=2)
    with pytest.raises(KeyboardInterrupt):
        jobs.run(resume=True, stop_at=3)
    privacy = jobs.run(resume=True)["privacy"]
    assert (privacy["lost_steps"], charged(tmp_path / "run")) == (1, 8)
    assert {block["epsilon"] for block in privacy["blocks"]} == {privacy["epsilon"]}
