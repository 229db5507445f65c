"""The device and precision of a run, and how its jobs share the cores."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, CancelledError, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TypeVar

import torch

Result = TypeVar("Result")


@dataclass(frozen=True)
class Compute:
    device: torch.device
    precision: str = "fp32"
    jobs: int = 1
    """How many clients or evaluations run side by side."""
    _abandoned: threading.Event = field(default_factory=threading.Event, compare=False)

    def autocast(self) -> AbstractContextManager[object]:
        if self.precision == "fp32":
            return nullcontext()
        return torch.autocast(self.device.type, dtype=torch.bfloat16)

    def run(self, tasks: Sequence[Callable[[], Result]], costs: Sequence[float]) -> list[Result]:
        """The results of the tasks, in their order. The costliest start first, so that all end together.

        Small networks scale poorly over threads, so each job gets its own share of them.
        """
        if self.jobs == 1 or len(tasks) == 1:
            return [task() for task in tasks]
        threads = torch.get_num_threads()
        jobs = min(self.jobs, len(tasks))
        pool = ThreadPoolExecutor(jobs, initializer=_limit_threads, initargs=(max(threads // jobs, 1),))
        try:
            futures = {i: pool.submit(tasks[i]) for i in sorted(range(len(tasks)), key=lambda i: -costs[i])}
            for finished in wait(futures.values(), return_when=FIRST_EXCEPTION).done:
                finished.result()
            return [futures[i].result() for i in range(len(tasks))]
        finally:
            self._abandoned.set()
            pool.shutdown(cancel_futures=True)
            self._abandoned.clear()
            torch.set_num_threads(threads)

    def stop_if_abandoned(self) -> None:
        """Long loops call this each step, so that Ctrl-C or one job's failure ends the other jobs at once."""
        if self._abandoned.is_set():
            raise CancelledError


def _limit_threads(threads: int) -> None:
    torch.get_num_threads()  # a thread's first call resets its count, so make that call now
    torch.set_num_threads(threads)
