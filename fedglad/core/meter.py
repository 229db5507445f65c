"""One progress figure for work that is nested and runs on several threads."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from fedglad.events import Listener, Progress, ignore


@dataclass(eq=False)
class Meter:
    """A share of a task. It is split among subtasks, and the leaves tick it off."""

    task: str
    listener: Listener
    lock: threading.Lock = field(default_factory=threading.Lock)
    share: float = 1.0
    parent: "Meter | None" = None
    done: float = field(default=0.0, init=False)

    @staticmethod
    def start(task: str = "", listener: Listener = ignore) -> "Meter":
        return Meter(task, listener)

    def split(self, weights: Sequence[float]) -> list["Meter"]:
        whole = sum(weights) or 1.0
        return [replace(self, share=self.share * weight / whole, parent=self) for weight in weights]

    def ticker(self, steps: int) -> Callable[[], None]:
        """A function to call after each of `steps` equal steps."""
        return lambda: self._add(self.share / steps)

    def fill(self) -> None:
        """Tick off the rest of this share: its work was skipped, or done elsewhere."""
        self._add(max(self.share - self.done, 0))

    def close(self) -> None:
        """End the whole task."""
        self.listener(Progress(self.task, 100, 100, "%"))

    def _add(self, share: float) -> None:
        with self.lock:
            meter = self
            while meter.parent is not None:
                meter.done += share
                meter = meter.parent
            meter.done += share
            self.listener(Progress(self.task, min(100 * meter.done, 99.9), 100, "%"))


UNWATCHED = Meter.start()
