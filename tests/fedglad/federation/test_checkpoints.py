import contextlib
import pickle
import random
import signal

import pytest
import torch

from fedglad.core.errors import InputError
from fedglad.core.records import DamagedRecord, Record
from fedglad.federation.checkpoints import Checkpoints
from fedglad.federation.messages import Exchange, Request

RECORD = Record({"model/A": {"blocks.0.weight": torch.arange(6.0).view(2, 3).T}}, {"round": [1, "é"]})


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_while_reading_is_not_taken_for_damage(number, tmp_path, monkeypatch):
    def interrupted(storage, index):
        if index == 0:  # torch probes a storage this way, and hides whatever that raises
            signal.raise_signal(number)
        return lookup(storage, index)

    RECORD.save(tmp_path / "r.safetensors")
    lookup = torch.UntypedStorage.__getitem__
    monkeypatch.setattr(torch.UntypedStorage, "__getitem__", interrupted)
    before = signal.signal(number, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            Record.load(tmp_path / "r.safetensors")
        assert signal.getsignal(number) is signal.default_int_handler
    finally:
        signal.signal(number, before)


def test_a_record_survives_the_disk(tmp_path):
    RECORD.save(tmp_path / "r.safetensors")
    loaded = Record.load(tmp_path / "r.safetensors")
    torch.testing.assert_close(loaded.parts, RECORD.parts)
    assert loaded.values == RECORD.values


@pytest.mark.parametrize("keep", [0, 7, 40, -1])
def test_a_truncated_record_is_named(keep, tmp_path):
    RECORD.save(path := tmp_path / "r.safetensors")
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(InputError, match=r"r\.safetensors is damaged"):
        Record.load(path)


def test_a_flipped_bit_is_noticed():
    message = bytearray(RECORD.encode())
    message[-1] ^= 1
    with pytest.raises(DamagedRecord):
        Record.decode(bytes(message))


def test_a_mangled_message_is_refused_or_is_the_same():
    draws, message = random.Random(0), RECORD.encode()
    for _ in range(300):
        mangled = bytearray(message[: draws.choice([len(message), draws.randrange(1, len(message))])])
        mangled[draws.randrange(len(mangled))] = draws.randrange(256)
        with contextlib.suppress(InputError):
            assert Record.decode(bytes(mangled)).digest() == RECORD.digest()


def test_a_pickle_is_not_a_message(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "sprung").touch, ()

    with pytest.raises(DamagedRecord):
        Record.decode(pickle.dumps(Trap()))
    assert not (tmp_path / "sprung").exists()


def take_turn(checkpoints, number, client, key="key"):
    """The client counts its turns, and uploads the count."""

    def work(state):
        counted = Record(values={"turns": state.values.get("turns", 0) + 1})
        return counted, counted

    request = Request(number, Exchange("count", frozenset()), Record())
    return checkpoints.answer(request, key, client, work).values["turns"]


@pytest.mark.parametrize(("keep_all", "left"), [(False, 2 + 2 + 1), (True, 5 + 5 + 1)])
def test_pruning_keeps_two_rounds_and_an_idle_clients_state(keep_all, left, tmp_path):
    checkpoints = Checkpoints(tmp_path, keep_all)
    take_turn(checkpoints, 1, client=1)
    for number in range(1, 6):
        assert take_turn(checkpoints, number, client=0) == number
        checkpoints.commit(number, RECORD)
    assert len(list(tmp_path.iterdir())) == left
    assert take_turn(Checkpoints(tmp_path, keep_all), 6, client=1) == 2


def test_only_the_same_request_is_answered_from_disk(tmp_path):
    request, checkpoints = Request(1, Exchange("count", frozenset()), Record()), Checkpoints(tmp_path, False)
    answers = [
        checkpoints.answer(request, key, 0, lambda _, n=n: (Record(values={"n": n}), Record())).values["n"]
        for n, key in enumerate("aab")
    ]
    assert answers == [0, 0, 2]


def test_an_exchange_that_is_not_kept_travels_as_such_and_leaves_no_file(tmp_path):
    sent = Request(1, Exchange("count", frozenset(), kept=False), Record())
    request, checkpoints = Request.of(Record.decode(sent.record().encode())), Checkpoints(tmp_path, False)
    answers = [
        checkpoints.answer(request, "key", 0, lambda _, n=n: (Record(values={"n": n}), Record())).values["n"]
        for n in range(2)
    ]
    assert answers == [0, 1]
    assert not list(tmp_path.iterdir())
