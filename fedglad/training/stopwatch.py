"""Where a training's time goes."""

import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


class _Moment:
    """On the host's clock, with the methods of a CUDA event."""

    def record(self, stream: object) -> None:
        self.seconds = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, later: "_Moment") -> float:
        return 1000 * (later.seconds - self.seconds)


class Stopwatch:
    """Seconds by phase. Time in an inner phase does not count towards the outer one.

    A CUDA device notes the moments itself, as it reaches them, so no step waits for it.
    """

    def __init__(self, device: torch.device | None = None) -> None:
        self._stream = torch.cuda.current_stream(device) if device and device.type == "cuda" else None
        self._seconds: dict[str, float] = defaultdict(float)
        self._phases: list[str] = []
        self._marks: deque[tuple[Any, str | None]] = deque()
        """Moments that are not counted yet, each with the phase that it begins."""

    @property
    def seconds(self) -> dict[str, float]:
        if self._stream is not None:
            self._stream.synchronize()
            self._count()
        return self._seconds

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self._phases.append(name)
        self._mark()
        try:
            yield
        finally:
            self._phases.pop()
            self._mark()

    def _mark(self) -> None:
        moment: Any = _Moment() if self._stream is None else torch.cuda.Event(enable_timing=True)
        moment.record(self._stream)
        self._marks.append((moment, self._phases[-1] if self._phases else None))
        self._count()

    def _count(self) -> None:
        while len(self._marks) > 1 and self._marks[1][0].query():
            began, phase = self._marks.popleft()
            if phase:
                self._seconds[phase] += began.elapsed_time(self._marks[0][0]) / 1000
