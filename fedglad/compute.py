"""The device and precision of a run, and how its jobs share the cores."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import TypeVar

import torch

Result = TypeVar("Result")

POLL_SECONDS = 0.1
PARTING_SECONDS = 1
_this_thread = threading.local()


class Overdue(Exception):
    """A task did not finish in the time that it was given."""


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

    def run(
        self, tasks: Sequence[Callable[[], Result]], costs: Sequence[float], processes: int = 1
    ) -> list[Result]:
        """The results of the tasks, in their order. The costliest start first, so that all end together.

        Small networks scale poorly over threads, so each job gets its own share of them. Where tasks hand
        their work to other `processes` like this one, as many more run at once.
        """
        if self.jobs * processes == 1 or len(tasks) <= 1:
            return [task() for task in tasks]
        threads = torch.get_num_threads()
        jobs = min(self.jobs, len(tasks))
        pool = ThreadPoolExecutor(jobs * processes, initializer=self._enter, initargs=(threads // jobs or 1,))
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

    def within(self, seconds: float, task: Callable[[], Result]) -> Result:
        """The task's result, or Overdue. The wait also ends when the jobs are abandoned.

        A thread cannot be killed. One that is given up stops at its next step, or is left hanging.
        """
        future: Future[Result] = Future()
        given_up, threads, end = threading.Event(), torch.get_num_threads(), time.monotonic() + seconds

        def work() -> None:
            _this_thread.given_up = given_up
            try:
                self._enter(threads)
                future.set_result(task())
            except BaseException as error:
                future.set_exception(error)

        thread = threading.Thread(target=work, daemon=True)
        thread.start()
        try:
            while not wait([future], POLL_SECONDS).done:
                self.stop_if_abandoned()
                if time.monotonic() > end:
                    raise Overdue
            return future.result()
        finally:
            given_up.set()
            thread.join(PARTING_SECONDS)  # Python may abort if it exits while a thread is in PyTorch

    def stop_if_abandoned(self) -> None:
        """Long loops call this each step, so that Ctrl-C, a deadline or another job's failure ends them."""
        if self._abandoned.is_set() or getattr(_this_thread, "given_up", self._abandoned).is_set():
            raise CancelledError

    def _enter(self, threads: int) -> None:
        """Prepare a new thread."""
        torch.get_num_threads()  # a thread's first call resets its count, so make that call now
        torch.set_num_threads(threads)
        if self.device.type == "cuda" and self.device.index is not None:
            torch.cuda.set_device(self.device)


def is_out_of_memory(error: BaseException) -> bool:
    phrases = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)
    )


def versions() -> dict[str, str]:
    """Of the software that decides a result."""
    return {"fedglad": version("fedglad"), "torch": str(torch.__version__)}
