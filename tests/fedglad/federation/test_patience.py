import threading
from types import SimpleNamespace

import pytest

from fedglad.core.records import Record
from fedglad.events import Notice
from fedglad.federation import clients, patience
from fedglad.federation.messages import Exchange, Request
from fedglad.federation.methods.fedavg import FedAvg
from fedglad.federation.patience import Overdue, Patience
from tests.fedglad import toy


def request(number=1, name="train"):
    return Request(number, Exchange(name, frozenset()), Record())


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(wall=0.0, cpu=0.0)
    fake = SimpleNamespace(monotonic=lambda: clock.wall, process_time=lambda: clock.cpu)
    monkeypatch.setattr(patience, "time", fake)
    return clock


def given_up_after(clock, wait, busy=False, stepping=False):
    """In seconds, or None after a day."""
    for second in range(1, 86400):
        clock.wall, clock.cpu = clock.wall + 1, clock.cpu + busy
        try:
            wait.check(second * stepping)
        except Overdue:
            return second
    return None


@pytest.mark.parametrize(
    ("other", "asked", "size", "how", "seconds"),
    [
        (0.05, request(), 100, {}, 61),
        (20, request(), 10, {}, 201),
        (20, request(), 300, {}, 601),
        (0.05, request(), 100, {"busy": True}, 601),
        (0.05, request(), 100, {"stepping": True}, None),
        (0.05, request(name="longer"), 100, {}, 601),
        (0.05, request(2), 100, {}, 601),
    ],
)
def test_the_default_deadline_follows_another_clients_time(other, asked, size, how, seconds, clock):
    pace, said = Patience(None, 60), []
    pace.start(request(), "client 0", 100, said.append)
    pace.note(100, other)
    assert given_up_after(clock, pace.start(asked, "client 1", size, said.append), **how) == seconds
    assert said == [Notice(f"Round {asked.round}: still waiting for client 1.")] * bool(seconds)


@pytest.mark.parametrize(("deadline", "seconds"), [(None, 599), (30, 29)])
def test_a_nights_sleep_counts_as_two_seconds(deadline, seconds, clock):
    wait = Patience(deadline, 60).start(request(), "client 0", 100, lambda notice: None)
    clock.wall += 8 * 3600
    wait.check()
    assert given_up_after(clock, wait) == seconds


@pytest.mark.parametrize("hung", [0, 1])
def test_a_hung_client_is_named_and_left_out_even_if_it_is_asked_first(hung, tmp_path, monkeypatch):
    release, honest, said = threading.Event(), FedAvg.client, []
    monkeypatch.setattr(
        FedAvg, "client", lambda *call: release.wait() if call[1].client == hung else honest(*call)
    )
    monkeypatch.setattr(patience, "NAMING_SECONDS", 0.3)
    monkeypatch.setattr(clients, "NEARBY_SECONDS", 0.7)
    note = Patience.note  # so that a loaded machine does not lengthen the test
    monkeypatch.setattr(Patience, "note", lambda self, size, seconds: note(self, size, 0.01))
    (absence,) = toy.distill(tmp_path, method="fedavg", listener=said.append).summary["left_out"]
    release.set()
    assert (absence["client"], absence["reason"][:16]) == (hung, "it seems to hang")
    assert Notice(f"Round 1: still waiting for client {hung}.") in said
