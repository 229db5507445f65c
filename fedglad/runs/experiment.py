"""What a distillation and a training share: a folder with config.toml, logs and a summary."""

import math
import shlex
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch

from fedglad.config.distill import DistillSettings
from fedglad.config.files import write_config
from fedglad.config.train import TrainSettings
from fedglad.core.compute import versions
from fedglad.core.errors import InputError
from fedglad.data.dataset import Dataset
from fedglad.events import Event, Listener, Measurement, Notice
from fedglad.privacy.data import SCORES_WITHHELD, is_scored_on_own_data
from fedglad.runs import identity
from fedglad.runs.folder import FORMAT, RunFolder
from fedglad.runs.report.tensorboard import TensorBoardLog
from fedglad.runs.result import Result
from fedglad.runs.runner import Runner, Summary

RunSettings = TypeVar("RunSettings", bound=DistillSettings | TrainSettings)


class Experiment(Runner, Generic[RunSettings]):
    """It never overwrites: one that is refused, or is finished already, is left as it is."""

    length: int

    def __init__(
        self, name: str, settings: RunSettings, dataset: Dataset, private: bool, listener: Listener
    ) -> None:
        """`name` begins that of the folder, if the settings leave it open."""
        self.name, self.settings, self.dataset = name, settings, dataset
        self.private, self.listener = private, listener
        self.withholds_scores = private and is_scored_on_own_data(dataset)

    def preview(self) -> Result:
        settings = self.settings
        values, unused = settings.flat(exclude_none=True), settings.unused()
        rows = [
            {"setting": name, "value": value, "origin": settings.origin(name)}
            for name, value in values.items()
            if name not in unused
        ]
        summary = {"settings": values, "config": settings.explained()}
        return Result(summary, Path(), list(self.dataset.classes), {"settings": rows})

    @contextmanager
    def claim(self) -> Iterator[Path]:
        output = self.settings.output
        with RunFolder.claim(output.out, output.logdir, self.name, output.resume) as folder:
            self.folder, self.board = folder, TensorBoardLog(folder.path, output.tensorboard)
            self.advice = f"continue with --out {shlex.quote(str(folder.path))} --resume"
            if self.private:
                folder.make_outside()
            yield folder.path

    def is_begun(self) -> bool:
        return self.folder.config.is_file()

    def start(self) -> None:
        self.folder.remove_scratch()
        self.folder.write_fingerprints(self.fingerprints(), torch.get_num_threads(), self.private)
        self.begin()
        write_config(self.folder.config, self.settings)

    def resume(self) -> int | None:
        folder, then = self.folder, identity.stored_settings(self.folder, self.settings)
        extension = self.extension(then)
        identity.check_same_settings(folder, then | extension, self.settings.flat(), self.listener)
        identity.check_same_data(folder, self.fingerprints())
        if self.is_finished():
            if extension:  # one that was begun is called off
                write_config(folder.config, self.settings)
            return None
        if not (began := folder.read_fingerprints()):
            raise InputError(
                f"Cannot resume {folder.path} without {folder.place('fingerprints.json', self.private)}, "
                "which tells if the data is the same. Put it back: a private run's folders move together."
            )
        threads = began.get("threads")
        if then["device"] == "cpu" and threads not in (None, torch.get_num_threads()):
            self.listener(Notice(f"The run began on {threads} threads, so it may differ by rounding."))
        folder.remove_scratch()
        folder.rewind_log(self.unit, math.inf)  # so that no notice is joined to a torn line
        done, first = self.restore()
        write_config(folder.config, self.settings)
        folder.rewind_log(self.unit, first)
        return done

    def work(self) -> Summary:
        with self.board:
            if self.withholds_scores:
                self.emit(Notice(SCORES_WITHHELD))
            return self.proceed()

    def finish(self, summary: Summary) -> None:
        self.folder.write_summary(self.shareable_summary(summary), summary)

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
    def proceed(self) -> Summary:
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
