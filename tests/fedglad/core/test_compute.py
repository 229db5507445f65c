import threading

import pytest
import torch

from fedglad.core.compute import Compute
from fedglad.core.meter import Meter

CPU = torch.device("cpu")


def test_results_keep_their_order_and_jobs_share_the_threads():
    threads = torch.get_num_threads()
    tasks = [lambda i=i: (i, torch.get_num_threads()) for i in range(5)]
    assert Compute(CPU, jobs=2).run(tasks, [1, 5, 2, 4, 3]) == [(i, max(threads // 2, 1)) for i in range(5)]
    assert torch.get_num_threads() == threads


def test_one_jobs_failure_ends_the_others():
    compute, started, steps = Compute(CPU, jobs=2), threading.Event(), []

    def long():
        for step in range(3000):
            steps.append(step)
            started.set()
            compute.stop_if_abandoned()
            threading.Event().wait(0.01)

    def failing():
        started.wait()
        raise KeyError("the cause")

    with pytest.raises(KeyError, match="the cause"):
        compute.run([long, failing], [1, 1])
    assert len(steps) < 3000
    assert compute.run([lambda: 1, lambda: compute.stop_if_abandoned()], [1, 1]) == [1, None]


def test_nested_meters_add_up():
    events = []
    first, second = Meter.start("task", events.append).split([1, 3])
    first.ticker(1)()
    second.split([1, 2])[0].ticker(5)()
    assert [event.done for event in events] == pytest.approx([25, 30])
