"""One progress figure for work that is nested and runs on several threads."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fedglad.events import Listener, Progress, ignore


class _Total:
    def __init__(self, task: str, listener: Listener) -> None:
        self.task, self.listener = task, listener
        self.done = 0.0
        self.lock = threading.Lock()

    def add(self, share: float) -> None:
        with self.lock:
            self.done += share
            self.listener(Progress(self.task, min(100 * self.done, 99.9), 100, "%"))


@dataclass(frozen=True)
class Meter:
    """A share of a task. It is split among subtasks, and the leaves tick it off."""

    total: _Total
    share: float = 1.0

    @staticmethod
    def start(task: str = "", listener: Listener = ignore) -> "Meter":
        return Meter(_Total(task, listener))

    def split(self, weights: Sequence[float]) -> list["Meter"]:
        whole = sum(weights) or 1.0
        return [Meter(self.total, self.share * weight / whole) for weight in weights]

    def ticker(self, steps: int) -> Callable[[], None]:
        """A function to call after each of `steps` equal steps."""
        return lambda: self.total.add(self.share / steps)

    def close(self) -> None:
        """End the whole task."""
        self.total.listener(Progress(self.total.task, 100, 100, "%"))


UNWATCHED = Meter.start()
