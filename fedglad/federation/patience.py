"""How long a client is waited for, when it is named, and when it is given up."""

import threading
import time
from collections.abc import Callable

from fedglad.events import Listener, Notice
from fedglad.federation.messages import Request

NAMING_SECONDS = 20.0
NEARBY_SECONDS, DISTANT_SECONDS = 60.0, 3600.0
"""The least patience: for one step in this process, and for a whole turn in one whose steps are not seen."""
MARGIN = 10
LONGEST_GAP_SECONDS = 2.0
"""Between two looks at a client. The rest of a longer gap is time that this machine slept."""
BUSY_SHARE = 0.05
"""Of a core. A process that uses less is waiting for something, and not computing."""


class Overdue(Exception):
    """The text completes "Left out client 3: ...", and tells nothing of any client's data."""

    @staticmethod
    def after(deadline: float) -> "Overdue":
        return Overdue(f"it gave no answer within --deadline {deadline:g} s")


class PutOff(Exception):
    """A client has stalled before any other has answered. Ask it again, once their times are known."""


class Patience:
    """It follows the times of the clients that have answered the same exchange in the same round."""

    def __init__(self, deadline: float | None, least: float, may_put_off: bool = False) -> None:
        self.deadline, self.least, self._may_put_off = deadline, least, may_put_off
        self._occasion: tuple[int, str] | None = None
        self._longest: tuple[float, float] | None = None
        """Seconds for a turn, and for an example."""
        self._put_off: set[str] = set()
        self._noting = threading.Lock()

    def start(self, request: Request, name: str, size: int, listener: Listener) -> "Wait":
        with self._noting:
            if self._occasion != (occasion := (request.round, request.exchange.name)):
                self._occasion, self._longest, self._put_off = occasion, None, set()
        notice = Notice(f"Round {request.round}: still waiting for {name}.")
        return Wait(self, name, size, lambda: listener(notice))

    def note(self, size: int, seconds: float) -> None:
        with self._noting:
            turn, example = self._longest or (0.0, 0.0)
            self._longest = max(turn, seconds), max(example, seconds / size)

    def expected(self, size: int) -> float | None:
        """The slowest answer's time, scaled up if this client is the larger."""
        return None if self._longest is None else max(self._longest[0], self._longest[1] * size)

    def puts_off(self, name: str) -> bool:
        first = self._may_put_off and name not in self._put_off
        self._put_off.add(name)
        return first


class Wait:
    """For one turn. A client that keeps taking steps is never given up, unless --deadline says so."""

    def __init__(self, patience: Patience, name: str, size: int, announce: Callable[[], None]) -> None:
        self._patience, self._name, self._size, self._announce = patience, name, size, announce
        self._looked, self._computed = time.monotonic(), time.process_time()
        self._steps, self._named = 0, False
        self._awake = self._idle = self._busy = 0.0
        """Seconds: in all, and of each kind since the last step."""

    def check(self, steps: int = 0, grace: float = 0.0) -> None:
        """Call it at least once a second. Raises Overdue or PutOff."""
        self._look(steps)
        patience, expected = self._patience, self._patience.expected(self._size)
        if not self._named and self._idle + self._busy > max(NAMING_SECONDS, 2 * (expected or 0)):
            self._named = True
            self._announce()
        if patience.deadline is not None:
            if self._awake > patience.deadline + grace:
                raise Overdue.after(patience.deadline)
        elif expected is None and self._idle > NAMING_SECONDS and patience.puts_off(self._name):
            raise PutOff
        elif self._idle + self._busy / MARGIN > self._limit(expected):  # a long step is no hang
            raise Overdue("it seems to hang. To wait longer, give --deadline")

    def answered(self) -> None:
        self._look(self._steps)
        self._patience.note(self._size, self._awake)

    def _limit(self, expected: float | None) -> float:
        least = self._patience.least
        return MARGIN * least if expected is None else max(least, MARGIN * expected)

    def _look(self, steps: int) -> None:
        now, computed = time.monotonic(), time.process_time()
        gap = min(now - self._looked, LONGEST_GAP_SECONDS)
        self._awake += gap
        if steps != self._steps:
            self._idle = self._busy = 0.0
        elif computed - self._computed > BUSY_SHARE * gap:
            self._busy += gap
        else:
            self._idle += gap
        self._looked, self._computed, self._steps = now, computed, steps
