"""The device and precision of a run, and how its jobs share the cores."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from queue import SimpleQueue
from typing import TypeVar

import torch

Result = TypeVar("Result")

POLL_SECONDS = 0.1
PARTING_SECONDS = 60
_this_thread = threading.local()


@dataclass
class _Watch:
    steps: int = 0
    given_up: bool = False


class _Worker(threading.Thread):
    """It serves one task after another: a new thread would have to set up PyTorch's caches again."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self.start()

    @staticmethod
    def spare() -> "_Worker":
        with suppress(IndexError):
            if (worker := _spare_workers.pop()).is_alive():  # none outlives a fork
                return worker
        return _Worker()

    def run(self) -> None:
        while work := self.inbox.get():
            work()
            del work

    def dismiss(self, seconds: int) -> None:
        """Wait while it computes, since Python may abort if it exits while a thread is in PyTorch."""
        self.inbox.put(None)
        for _ in range(seconds):
            computed = time.process_time()
            self.join(1)
            if not self.is_alive() or time.process_time() - computed < 0.05:
                return


_spare_workers: list[_Worker] = []


@dataclass(frozen=True)
class Compute:
    device: torch.device
    precision: str = "fp32"
    jobs: int = 1
    """How many clients or evaluations run side by side."""
    _abandoned: threading.Event = field(default_factory=threading.Event, compare=False)

    @property
    def stacks(self) -> bool:
        """Whether small networks run as one. That pays where a kernel costs more to start than to run."""
        return self.device.type not in ("cpu", "mps") and self.jobs == 1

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

    def watching(self, task: Callable[[], Result], check: Callable[[int], None]) -> Result:
        """The task's result. `check` is shown the steps that it has taken so far, and raises to give it up.

        A thread cannot be killed. One that is given up stops at its next step, or is left hanging.
        """
        future: Future[Result] = Future()
        watch, threads = _Watch(), torch.get_num_threads()

        def work() -> None:
            _this_thread.watch = watch
            try:
                self._enter(threads)
                future.set_result(task())
            except BaseException as error:
                future.set_exception(error)

        worker = _Worker.spare()
        try:
            worker.inbox.put(work)
            while not wait([future], POLL_SECONDS).done:
                self.stop_if_abandoned()
                check(watch.steps)
        except BaseException as error:
            watch.given_up = True
            worker.dismiss(PARTING_SECONDS if isinstance(error, KeyboardInterrupt | CancelledError) else 1)
            raise
        _spare_workers.append(worker)
        return future.result()

    def stop_if_abandoned(self) -> None:
        """Long loops call this each step, so that Ctrl-C, a deadline or another job's failure ends them."""
        watch = getattr(_this_thread, "watch", None) or _Watch()
        watch.steps += 1
        if watch.given_up or self._abandoned.is_set():
            raise CancelledError

    def _enter(self, threads: int) -> None:
        """Prepare a new thread."""
        if torch.get_num_threads() != threads:  # a thread's first call resets its count, so it comes first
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
