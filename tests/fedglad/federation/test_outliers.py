import pytest
import torch

from fedglad.core.records import Record
from fedglad.federation.messages import Exchange, Request, Upload
from fedglad.federation.outliers import outliers
from tests.fedglad import toy

START = {"w": torch.ones(4), "batches": torch.tensor(0)}
REQUEST = Request(1, Exchange("any", frozenset()), Record({"weights": START}))


def left_out(part, values, sizes=None, dtype=torch.float32):
    contents = (
        {"w": torch.full((4,), value, dtype=dtype), "batches": torch.tensor(10**9)} for value in values
    )
    uploads = [Upload(k, sizes[k] if sizes else 100, Record({part: x})) for k, x in enumerate(contents)]
    return sorted(outliers(REQUEST, uploads))


@pytest.mark.parametrize(
    ("values", "sizes", "far"),
    [
        ([1.1, 0.9, 100.0, 1.2], None, [2]),
        ([1.1, 1e6], None, [1]),
        ([1.1, 1e30, 0.9, -1e6, 1.2], None, [1, 3]),  # two do not hide each other, nor does an overflow
        ([1.1, 1e6, 0.9], [1000, 12, 1000], [1]),
        ([1.001, 1.001, 1.001, 5.0], None, []),  # the others hardly moved
        ([1.2, 1.2, 21.0], [10, 10, 5000], []),  # it took far more steps
        ([1.2, 1.2, 21.0], [5000, 5000, 10], []),  # its noise was divided by far less
        ([1.0, 1.0, 9.0], None, []),  # nobody else trained
        ([1e6], None, []),
    ],
)
def test_weights_are_judged_by_their_step(values, sizes, far):
    assert left_out("weights", values, sizes) == far


def test_other_parts_are_judged_as_they_are():
    assert left_out("gradients", [0.01, -0.02, 6e4, 0.5, 0.0], dtype=torch.float16) == [2]


@pytest.mark.parametrize(
    "options", [{"prior_shift": 1.0, "lr_net": 0.2}, {"norm": "batch"}, {"method": "fednova"}], ids=str
)
def test_honest_clients_that_hold_little_more_than_a_class_each_all_count(options, tmp_path):
    plan = toy.plan(**{"method": "fedavg", "beta": 0.01, "nworkers": 3, "rounds": 3} | options)
    assert toy.rounds(plan, tmp_path)[-1].absences == []
