import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from fedglad.core.errors import InputError
from fedglad.privacy.ledger import BudgetExhausted, Ceiling, Ledger
from fedglad.privacy.mechanism import Mechanism
from tests.fedglad.privacy.reference import independent_epsilon

PLAN = {"weights": Mechanism(0.1, 2.0, 10), "counts": Mechanism(1.0, 15.0, 2)}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "ledgers" / "ledger.json"


def test_unequal_clients_that_sit_out_and_restart_match_an_independent_accountant(tmp_path):
    for size, rounds_asked in ((300, 4), (2000, 1), (40, 3)):
        path, rate = tmp_path / f"{size}.json", min(1.0, 64 / size)
        Ledger(path).declare("run", {"weights": Mechanism(rate, 3.0, 20), "counts": PLAN["counts"]})
        Ledger(path).account("run").charge("counts")
        for _ in range(rounds_asked):
            Ledger(path).account("run").charge("weights", 5)
        theirs = independent_epsilon([(rate, 3.0, 5 * rounds_asked), (1.0, 15.0, 1)], 1e-5)
        assert 0.995 * theirs <= Ledger(path).epsilon(1e-5) <= 1.03 * theirs


def test_a_charge_that_cannot_be_paid_takes_nothing(path):
    account = Ledger(path).declare("run", PLAN)
    assert account.charge("weights", 8) == Mechanism(0.1, 2.0, 8)
    before = path.read_bytes()
    with pytest.raises(BudgetExhausted, match="has 2 left"):
        account.charge("weights", 3)
    with pytest.raises(BudgetExhausted):
        account.charge("undeclared")
    with pytest.raises(InputError):
        account.charge("weights", -1)
    assert path.read_bytes() == before


def test_a_ticket_is_charged_once_until_it_is_used(path):
    account = Ledger(path).declare("run", PLAN)
    assert [account.charge("weights", times, "a").count for times in (6, 9)] == [6, 6]
    account.use("weights", "a")
    with pytest.raises(BudgetExhausted, match="has 4 left"):
        account.charge("weights", 6, "a")


def test_declaring_again_refunds_nothing_and_changes_nothing(path):
    Ledger(path).declare("run", PLAN).charge("weights", 4)
    assert Ledger(path).declare("run", PLAN).spent()["weights"].count == 4
    with pytest.raises(InputError, match="cannot change"):
        Ledger(path).declare("run", PLAN | {"weights": Mechanism(0.1, 2.0, 11)})


def test_threads_cannot_overdraw(path):
    Ledger(path).declare("run", PLAN)

    def paid(_):
        try:
            return Ledger(path).account("run").charge("weights").count
        except BudgetExhausted:
            return 0

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(paid, range(16))) == 10
    assert Ledger(path).history()["run"]["weights"].count == 10


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: text[: len(text) // 2],
        lambda text: "[]",
        lambda text: "[" * 100_000,
        lambda text: text.replace('"charged": 7', '"charged": 0'),
        lambda text: json.dumps({key: value for key, value in json.loads(text).items() if key != "checksum"}),
    ],
)
def test_a_damaged_ledger_is_refused_and_left_as_it_is(path, damage):
    account = Ledger(path).declare("run", PLAN)
    account.charge("weights", 7)
    path.write_text(damaged := damage(path.read_text()))
    for use in (lambda: account.charge("weights"), lambda: Ledger(path).declare("other", PLAN)):
        with pytest.raises(InputError, match="damaged"):
            use()
    assert path.read_text() == damaged


def test_a_ledger_survives_an_editors_line_ends_but_not_loss_or_a_newer_format(path):
    account = Ledger(path).declare("run", PLAN)
    account.charge("counts")
    text = path.read_text()
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert account.spent()["counts"].count == 1
    path.write_text(text.replace('"format": 1', '"format": 99'))
    with pytest.raises(InputError, match="Upgrade"):
        account.spent()
    path.unlink()
    with pytest.raises(InputError, match="missing"):
        account.charge("counts")


def test_a_ceiling_binds_every_later_run_and_holds_by_an_independent_accountant(path):
    step, runs = Mechanism(0.05, 3.0, 20), 0
    Ledger(path, Ceiling.at(1, 1e-5)).declare("first", {})
    with pytest.raises(BudgetExhausted, match="ceiling of 1"):
        for runs in range(100):
            Ledger(path).declare(f"run {runs}", {"weights": step}).charge("weights", 20)
    assert 0.75 < independent_epsilon([(0.05, 3.0, 20 * runs)], 1e-5) <= 1
    with pytest.raises(InputError, match="cannot change"):
        Ledger(path, Ceiling.at(5, 1e-5)).declare("greedy", PLAN)


def test_runs_that_declared_side_by_side_cannot_pass_the_ceiling_together(path):
    plan = {"weights": Mechanism(1.0, 5.0, 1)}
    first, second = (Ledger(path, Ceiling.at(1, 1e-5)).declare(run, plan) for run in "ab")
    first.charge("weights")
    with pytest.raises(BudgetExhausted):
        second.charge("weights")
