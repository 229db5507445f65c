"""Where a training's time goes."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch


class Stopwatch:
    """Seconds by phase. Time in an inner phase does not count towards the outer one."""

    def __init__(self, device: torch.device | None = None) -> None:
        """With a `device`, each reading waits for it. That is exact, but slows a GPU."""
        self.seconds: dict[str, float] = defaultdict(float)
        self._device = device
        self._phases: list[str] = []
        self._last = 0.0

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self._read()
        self._phases.append(name)
        try:
            yield
        finally:
            self._read()
            self._phases.pop()

    def _read(self) -> None:
        if self._device is not None and self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)
        now = time.perf_counter()
        if self._phases:
            self.seconds[self._phases[-1]] += now - self._last
        self._last = now
