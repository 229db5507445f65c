"""The course that `distill`, `train`, `evaluate`, `sweep` and `audit` all take."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from fedglad.core.checkpoints import ROUNDS, CheckpointStore
from fedglad.core.errors import RunError
from fedglad.core.files import SCRATCH_PREFIX, claimed, write_json
from fedglad.core.records import Record
from fedglad.events import Event, Listener, Notice, ignore
from fedglad.federation.clients import is_full_disk
from fedglad.runs.estimate import Estimate
from fedglad.runs.folder import FORMAT
from fedglad.runs.result import Result

Summary = dict[str, Any]


class Runner(ABC):
    """A subclass's constructor reads and checks all that it can, and writes nothing. `run` does the rest."""

    unit: ClassVar[str]
    """What the work is counted in."""
    length: int | None = None
    """How many units there are, if that is known beforehand."""
    advice = "give the same command again"
    """How to continue after a stop."""
    listener: Listener

    def run(self, dry_run: bool = False) -> Result:
        self.introduce()
        if dry_run:
            preview = self.preview()
            if (estimate := self.estimate(dry_run=True)) is None:
                return preview
            self.listener(Notice(str(estimate)))
            return replace(preview, summary=preview.summary | {"estimate": asdict(estimate)})
        self._tell_estimate()
        self.execute()
        return self.result()

    def execute(self) -> None:
        with self.claim() as path, self._resumable(path):
            if not self.is_begun():
                self.start()
            elif (done := self.resume()) is None:
                self.listener(Notice(f"{path} is finished already. These are its stored results."))
                return
            else:
                count = f"{done:,}" if self.length is None else f"{done:,} of {self.length:,}"
                units = f"{self.unit} is" if count == "1" else f"{self.unit}s are"
                self.emit(Notice(f"Resuming {path}: {count} {units} done."))
            self.finish(self.work())

    def emit(self, event: Event) -> None:
        """Tell the listener, and any logs."""
        self.listener(event)

    def introduce(self) -> None:
        """Say what is about to be done."""

    def estimate(self, dry_run: bool = False) -> Estimate | None:
        """What the work will cost, from a few timed steps. None if it is told in some other way."""
        return None

    @abstractmethod
    def preview(self) -> Result:
        """That of a dry run."""

    @abstractmethod
    def claim(self) -> AbstractContextManager[Path]:
        """Keep other processes out of the folder in which the work is kept."""

    @abstractmethod
    def is_begun(self) -> bool:
        """Whether `start` has been done in that folder."""

    @abstractmethod
    def start(self) -> None:
        """Store the configuration, after whatever else must precede the first checkpoint."""

    @abstractmethod
    def resume(self) -> int | None:
        """Take up the checkpoints. Returns the units that are done, or None if nothing at all is left."""

    @abstractmethod
    def work(self) -> Summary:
        """All that is left to do, with checkpoints on the way."""

    @abstractmethod
    def finish(self, summary: Summary) -> None:
        """Write the summary, and only then delete the checkpoints that are no longer needed."""

    @abstractmethod
    def result(self) -> Result:
        """What the command returns."""

    def _tell_estimate(self) -> None:
        """Only the listener hears it: it depends on the data, so it stays out of the logs."""
        try:
            costs = None if self.listener is ignore else self.estimate()
        except Exception as error:  # an estimate is not worth a run
            self.listener(Notice(f"Could not estimate the cost: {error}"))
        else:
            if costs:
                self.listener(Notice(str(costs)))

    @contextmanager
    def _resumable(self, path: Path) -> Iterator[None]:
        """Say how to go on after Ctrl-C or a full disk."""
        try:
            yield
        except KeyboardInterrupt:
            self.listener(Notice(f"Stopped. What was finished is kept: {self.advice}"))
            raise
        except Exception as error:
            if not is_full_disk(error):
                raise
            raise RunError(f"There is no space left for {path}. Free some, then {self.advice}") from error


class PartsRunner(Runner):
    """For work that measures what exists. Each finished part is kept in `folder` until the whole is written.

    A part is used again only under the same `identity`, so other settings or data simply start afresh.
    """

    folder: Path

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """The settings and fingerprints that the parts depend on."""

    def part(self, name: str, work: Callable[[], Record]) -> Record:
        """The stored part of this name, or else the result of `work`, which is then stored."""
        return self._parts.evaluation(f"{self._key}_{name}", work)

    @contextmanager
    def claim(self) -> Iterator[Path]:
        with claimed(self.folder, "Wait for it, or choose another --out."):
            yield self.folder

    def is_begun(self) -> bool:
        return self._configuration.is_file()

    def start(self) -> None:
        write_json(self._configuration, {"format": FORMAT} | self._identity)

    def resume(self) -> int:
        return len(list(self.folder.glob(f"evaluation_{self._key}_*")))

    def forget_parts(self) -> None:
        self._parts.forget_evaluations()
        for path in (*self.folder.glob("settings_*.json"), *self.folder.glob(f"{SCRATCH_PREFIX}*")):
            path.unlink()

    @cached_property
    def _identity(self) -> dict[str, Any]:
        return self.identity()

    @cached_property
    def _key(self) -> str:
        return hashlib.sha256(json.dumps(self._identity).encode()).hexdigest()[:16]

    @property
    def _configuration(self) -> Path:
        return self.folder / f"settings_{self._key}.json"

    @cached_property
    def _parts(self) -> CheckpointStore:
        return CheckpointStore(self.folder, ROUNDS, self.listener)
