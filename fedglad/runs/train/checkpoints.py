"""A training's checkpoints, by the number of steps behind them."""

import math
import re
from pathlib import Path

from fedglad.core.errors import InputError
from fedglad.core.records import DamagedRecord, Record
from fedglad.events import Listener, Notice

LANDMARKS = 10

_NAME = re.compile(r"step_(\d+)\.safetensors")


class StepCheckpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def steps(self) -> list[int]:
        return sorted(
            int(match[1]) for path in self.folder.glob("*") if (match := _NAME.fullmatch(path.name))
        )

    def save(self, step: int, record: Record) -> None:
        record.save(self._path(step))

    def load(self, step: int) -> Record:
        return Record.load(self._path(step))

    def latest(self, listener: Listener) -> Record | None:
        """The newest that is whole. None if there never was one."""
        for step in reversed(steps := self.steps()):
            try:
                return self.load(step)
            except DamagedRecord:
                listener(Notice(f"{self._path(step)} is damaged, and is passed over."))
        if steps:
            raise InputError(
                f"Every checkpoint in {self.folder} is damaged. Restore one, or start a new run."
            )
        return None

    def thin(self, every: int, total: int) -> None:
        """Keep the last two to resume from, and about ten over the whole run for an audit."""
        stride = every * math.ceil(total / every / LANDMARKS)
        for step in self.steps()[:-2]:
            if step % stride:
                self._path(step).unlink()

    def _path(self, step: int) -> Path:
        return self.folder / f"step_{step:08d}.safetensors"
