"""The course of every run: claim the folder, start or resume, store the settings, log, write the summary."""

import math
import shlex
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import torch

from fedglad.config.distill import DistillSettings
from fedglad.config.files import write_config
from fedglad.config.train import TrainSettings
from fedglad.core.compute import versions
from fedglad.core.errors import InputError, RunError
from fedglad.data.dataset import Dataset
from fedglad.events import Event, Listener, Measurement, Notice
from fedglad.federation.clients import is_full_disk
from fedglad.privacy.data import SCORES_WITHHELD, is_scored_on_own_data
from fedglad.runs import identity
from fedglad.runs.folder import FORMAT, RunFolder
from fedglad.runs.report.tensorboard import TensorBoardLog

Summary = dict[str, Any]
RunSettings = TypeVar("RunSettings", bound=DistillSettings | TrainSettings)


@contextmanager
def resumable(path: Path, advice: str, listener: Listener) -> Iterator[None]:
    """Say how to go on after Ctrl-C or a full disk."""
    try:
        yield
    except KeyboardInterrupt:
        listener(Notice(f"Stopped. What was finished is kept: {advice}"))
        raise
    except Exception as error:
        if not is_full_disk(error):
            raise
        raise RunError(f"There is no space left for {path}. Free some, then {advice}") from error


class Runner(ABC, Generic[RunSettings]):
    """A subclass supplies the work. A run that is refused, or is finished already, is left as it is."""

    unit: ClassVar[str]
    """What the run's progress is counted in, and the key of that number in its measurements."""

    def __init__(
        self, settings: RunSettings, dataset: Dataset, length: int, private: bool, listener: Listener
    ) -> None:
        self.settings, self.length, self.private, self.listener = settings, length, private, listener
        self.withholds_scores = private and is_scored_on_own_data(dataset)

    def execute(self, name: str) -> RunFolder:
        """`name` begins that of the folder, if the settings leave it open."""
        output = self.settings.output
        with RunFolder.claim(output.out, output.logdir, name, output.resume) as folder:
            self.folder, self.board = folder, TensorBoardLog(folder.path, output.tensorboard)
            advice = f"continue with --out {shlex.quote(str(folder.path))} --resume"
            with resumable(folder.path, advice, self.listener):
                if self.private:
                    folder.make_outside()
                if self._resume() if folder.config.is_file() else self._start():
                    self._finish()
        return folder

    def emit(self, event: Event) -> None:
        """Tell the listener and the logs."""
        shareable = self.shareable(event) if self.private and isinstance(event, Measurement) else event
        if shareable != event:
            self.folder.log(event, outside=True)
        if shareable is not None:
            self.folder.log(shareable)
            self.board(shareable)
        self.listener(event)

    def facts(self, backend: str) -> Summary:
        """How the run was computed, with which every summary begins."""
        compute = self.settings.compute
        return {
            "format": FORMAT,
            "versions": versions(),
            "backend": backend,
            "device": compute.device,
            "precision": compute.precision,
            "threads": torch.get_num_threads(),
        }

    @abstractmethod
    def fingerprints(self) -> dict[str, str]:
        """A digest of each thing that must be the same when the run is resumed."""

    @abstractmethod
    def begin(self) -> None:
        """Write what a new run needs before its first checkpoint."""

    @abstractmethod
    def restore(self) -> tuple[int, int]:
        """Load the last whole checkpoint. Returns the units done, and the first to be measured again."""

    @abstractmethod
    def work(self) -> Summary:
        """All that is left to do. Returns the full summary."""

    @abstractmethod
    def shareable(self, measurement: Measurement) -> Measurement | None:
        """As much of it as a private run's guarantee covers."""

    @abstractmethod
    def shareable_summary(self, full: Summary) -> Summary:
        """As much of it as the run's guarantee, if any, covers."""

    def extension(self, then: dict[str, Any]) -> dict[str, Any]:
        """The changes to these stored settings that only move the run's end."""
        return {}

    def is_finished(self) -> bool:
        return self.folder.summary.is_file()

    def tidy(self) -> None:
        """Delete what a finished run no longer needs."""

    def _start(self) -> bool:
        """config.toml comes last: until it is there, nothing has run, and the folder can be started again."""
        self.folder.remove_scratch()
        self.folder.write_fingerprints(self.fingerprints(), torch.get_num_threads(), self.private)
        self.begin()
        write_config(self.folder.config, self.settings)
        return True

    def _finish(self) -> None:
        with self.board:
            if self.withholds_scores:
                self.emit(Notice(SCORES_WITHHELD))
            full = self.work()
        self.folder.write_summary(self.shareable_summary(full), full)
        self.tidy()

    def _resume(self) -> bool:
        """Whether any work is left."""
        folder, then = self.folder, identity.stored_settings(self.folder, self.settings)
        extension = self.extension(then)
        identity.check_same_settings(folder, then | extension, self.settings.flat(), self.listener)
        identity.check_same_data(folder, self.fingerprints())
        if self.is_finished():
            if extension:  # one that was begun is called off
                write_config(folder.config, self.settings)
            self.listener(Notice(f"{folder.path} is finished already. These are its stored results."))
            return False
        if not (began := folder.read_fingerprints()):
            raise InputError(
                f"Cannot resume {folder.path} without {folder.place('fingerprints.json', self.private)}, "
                "which tells if the data is the same. Put it back: a private run's folders move together."
            )
        if then["device"] == "cpu" and (threads := began.get("threads")) not in (
            None,
            torch.get_num_threads(),
        ):
            self.listener(Notice(f"The run began on {threads} threads, so it may differ by rounding."))
        folder.remove_scratch()
        folder.rewind_log(self.unit, math.inf)  # so that no notice is joined to a torn line
        done, first = self.restore()
        write_config(folder.config, self.settings)
        folder.rewind_log(self.unit, first)
        self.emit(Notice(f"Resuming {folder.path}: {done:,} of {self.length:,} {self.unit}s are done."))
        return True
