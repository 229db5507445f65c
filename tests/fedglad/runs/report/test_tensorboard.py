import json

import pytest

from fedglad.config import output
from fedglad.core.errors import InputError
from tests.fedglad import toy
from tests.fedglad.finished import MODEL


def test_tensorboard_gets_the_events_of_the_log(tmp_path):
    reading = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    toy.distill(tmp_path, space="p", rounds=2, eval_mode="S", tensorboard=True)
    board = reading.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    events = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    logged = {e["round"]: e["accuracy"][MODEL]["test"] for e in events if e["event"] == "round"}
    curve = board.Scalars(f"round/accuracy/{MODEL}/test")
    assert {point.step: point.value for point in curve} == pytest.approx(logged)
    (control,) = [event for event in events if event.get("set") == "random_real"]
    (point,) = board.Scalars(f"evaluation/{MODEL}/random_real/mean")
    assert (point.step, point.value) == pytest.approx((2, control["mean"]))


def test_without_the_extra_the_flag_is_refused_before_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(output, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"fedglad\[tensorboard\]"):
        toy.distill(tmp_path / "run", tensorboard=True)
    assert not (tmp_path / "run").exists()
