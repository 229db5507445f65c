"""A folder of checkpoints. One that is damaged is named, and then treated as missing."""

import re
from collections.abc import Callable, Container
from pathlib import Path

from pydantic import BaseModel, ValidationError

from fedglad.core.records import DamagedRecord, Record
from fedglad.events import Listener, Notice, ignore

STEPS, ROUNDS = "step_{:08d}", "server_round_{:05d}"


class CheckpointStore:
    """`series` names the checkpoints that are numbered by how far a run has come."""

    def __init__(self, folder: Path, series: str, listener: Listener = ignore) -> None:
        self.folder, self._series, self._listener = folder, series, listener
        self._reported: set[Path] = set()

    def numbers(self) -> list[int]:
        name = re.compile(self._series.partition("{")[0] + r"(\d+)\.safetensors")
        return sorted(int(match[1]) for path in self.folder.glob("*") if (match := name.fullmatch(path.name)))

    def path(self, number: int) -> Path:
        return self.folder / f"{self._series.format(number)}.safetensors"

    def latest(self) -> Record | None:
        """The newest that a run can continue from."""
        return next(filter(None, map(self.whole, reversed(self.numbers()))), None)

    def whole(self, number: int) -> Record | None:
        return self.read(self.path(number))

    def keep_only(self, kept: Container[int], below: int) -> None:
        for number in self.numbers():
            if number < below and number not in kept:
                self.path(number).unlink()

    def evaluation(self, key: str, work: Callable[[], Record]) -> Record:
        """The result that is stored under `key`, or else that of `work`, which is then stored."""
        path = self.folder / f"evaluation_{key}.safetensors"
        if (result := self.read(path)) is None:
            (result := work()).save(path)
        return result

    def forget_evaluations(self) -> None:
        for path in self.folder.glob("evaluation_*.safetensors"):
            path.unlink()

    def read(self, path: Path, kind: type[BaseModel] | None = None) -> Record | None:
        try:
            record = Record.load(path)
            if kind is not None:
                kind.model_validate(record.values)
            return record
        except FileNotFoundError:
            return None
        except (DamagedRecord, ValidationError):
            if path not in self._reported:
                self._reported.add(path)
                self._listener(Notice(f"{path} is damaged, and is passed over."))
            return None
