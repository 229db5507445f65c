"""Carry out a training of any task, from its start or its last checkpoint, and write its folder."""

import math
import operator
import pkgutil
import shlex
import threading
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from fedglad.config.files import write_config
from fedglad.config.train import KIND, TrainSettings
from fedglad.core.compute import versions
from fedglad.core.errors import InputError, RunError
from fedglad.core.records import Record
from fedglad.events import Event, Listener, Measurement, Notice, Progress, ignore
from fedglad.privacy.data import SCORES_WITHHELD, is_scored_on_own_data
from fedglad.runs.folder import FORMAT, RunFolder
from fedglad.runs.grids import save_grid
from fedglad.runs.report.tensorboard import TensorBoardLog
from fedglad.runs.schemas import UNPACKING_ERRORS, fitting_together
from fedglad.runs.train import continuation
from fedglad.runs.train.checkpoints import StepCheckpoints
from fedglad.runs.train.plan import make_plan
from fedglad.training.tasks.base import GenerativeTask, Task
from stylegan_xl.ops import backend_name

PHASES = ("data", "forward", "backward", "evaluation", "other")
SAMPLING = "sampling"


@dataclass(frozen=True)
class Trained:
    folder: Path
    summary: dict[str, Any]
    """With the times and scores that a private run keeps out of its folder."""


def run_training(
    settings: TrainSettings,
    listener: Listener = ignore,
    stop: threading.Event | None = None,
    command: str = KIND,
) -> Trained:
    """Train, or continue to. Once `stop` is set, the run writes a checkpoint and raises RunError.

    That error says how to resume, with `command`.
    """
    earlier = _earlier_run(settings)
    plan = replace(make_plan(settings, listener), earlier=earlier and earlier.path)
    if earlier:
        continuation.check_settings(earlier, plan.settings)
        continuation.check_data(earlier, plan.fingerprint)
        if earlier.summary.is_file():
            listener(Notice(f"{earlier.path} has finished already."))
            return Trained(earlier.path, earlier.read_full_summary())
    task: Task[Any] = pkgutil.resolve_name(settings.runner)(plan, listener)
    with (
        RunFolder.create(settings.out, settings.logdir, settings.task, settings.resume) as folder,
        TensorBoardLog(folder.path, settings.tensorboard) as board,
    ):
        folder.remove_scratch()
        folder.rewind_log(0)
        run = _Run(task, folder, board, listener)
        if not run.train(stop or threading.Event()):
            raise RunError(
                f"Stopped after step {run.step:,} of {plan.steps:,}. "
                f"Continue with: {command} --resume --out {shlex.quote(str(folder.path))}"
            )
        return Trained(folder.path, run.finish())


def _earlier_run(settings: TrainSettings) -> RunFolder | None:
    if settings.out is None:
        return None
    folder = RunFolder(settings.out)
    if folder.summary.exists() and not settings.resume:
        raise InputError(f"{folder.path} is not empty, and a run never overwrites. Choose another --out.")
    folder.check(settings.resume)
    return folder if folder.config.is_file() else None


class _Run:
    def __init__(self, task: Task[Any], folder: RunFolder, board: TensorBoardLog, listener: Listener) -> None:
        self.task, self.plan, self.settings, self.stopwatch = task, task.plan, task.settings, task.stopwatch
        self.folder, self.board, self.listener = folder, board, listener
        if self.plan.private:
            folder.make_outside()
        self.withholds_scores = self.plan.private and is_scored_on_own_data(self.plan.dataset)
        task.enter(folder.path)
        self.phases = (*PHASES, SAMPLING) if isinstance(task, GenerativeTask) else PHASES
        self.checkpoints = StepCheckpoints(folder.checkpoints)
        self.checkpoint_every = self.settings.checkpoint_every or self.plan.evaluate_every
        self.fingerprint = self.plan.fingerprint
        self.step = 0
        self.figures: dict[str, Any] | None = None
        """Those of the present weights, if they were measured."""

    def train(self, stop: threading.Event) -> bool:
        """Whether the last step was reached."""
        self._restore()
        # After any ledger, which a run that has this file must have, and after all that can refuse a resume.
        write_config(self.folder.config, self.settings)
        self._announce()
        self._save()
        while self.step < self.plan.steps:
            if stop.is_set():
                self._save()
                return False
            with self.stopwatch.phase("other"):
                self._advance()
        return True

    def finish(self) -> dict[str, Any]:
        own = self.task.finish(self.folder.path, self.figures or self._measure())
        summary = full = self._summary() | own
        if self.plan.private:
            summary = full | dict.fromkeys(("seconds", "backward_seconds"))
        if self.withholds_scores:
            data = full["data"] | {"test_images": None}
            summary = summary | dict.fromkeys(own.keys() - self.task.unscored) | {"data": data}
        self.folder.write_summary(summary, full)
        return full

    def _emit(self, event: Event) -> None:
        shared = event
        if isinstance(event, Measurement) and self.plan.private:
            self.folder.log(event, outside=True)
            withheld = {"seconds", *(self.plan.held_out if self.withholds_scores else ())}
            shared = replace(event, values={k: x for k, x in event.values.items() if k not in withheld})
        self.folder.log(shared)
        self.board(shared)
        self.listener(event)

    def _advance(self) -> None:
        self.task.step(self.step)
        self.step, self.figures = self.step + 1, None
        self._emit(Progress("Training", self.step, self.plan.steps))
        if isinstance(self.task, GenerativeTask) and self._due(self.task.sample_every):
            self._draw(self.task)
        if self._due(self.plan.evaluate_every):
            self.figures = self._measure()
        if self._due(self.checkpoint_every):
            self._save()

    def _due(self, every: int) -> bool:
        return self.step == self.plan.steps or self.step % every == 0

    def _measure(self) -> dict[str, Any]:
        with self.stopwatch.phase("evaluation"):
            figures = self.task.measure(self.step)
        position = {"step": self.step, "epoch": math.ceil(self.step / self.plan.batches.per_epoch)}
        self._emit(Measurement("epoch", position | figures | {"seconds": self._seconds()}))
        return figures

    def _draw(self, task: GenerativeTask[Any]) -> None:
        with self.stopwatch.phase(SAMPLING):
            pixels = task.samples()
        name = "samples.png" if self.step == self.plan.steps else f"samples_{self.step:08d}.png"
        save_grid(pixels, self.folder.path / name, math.isqrt(len(pixels)))
        self.board.picture("samples", self.folder.path / name, self.step)
        self._emit(Measurement("samples", {"step": self.step, "file": name}))

    def _save(self) -> None:
        self.checkpoints.save(self.step, self.task.state() | Record(values={"step": self.step}))
        continuation.write_notes(self.folder, self.fingerprint, self._seconds(), self.plan.private)
        if not self.settings.force_save:
            self.checkpoints.thin(self.checkpoint_every, self.plan.steps)

    def _restore(self) -> None:
        if record := self.checkpoints.latest(self._emit):
            with fitting_together(self.folder.path, *UNPACKING_ERRORS):
                self.task.restore(record)
                self.step = range(self.plan.steps + 1).index(operator.index(record.values["step"]))
                seconds = continuation.check_data(self.folder, self.fingerprint)
                self.stopwatch.seconds.update({phase: float(seconds.get(phase, 0)) for phase in self.phases})
            self._emit(Notice(f"Resuming after step {self.step:,} of {self.plan.steps:,}."))
        self.step = self.task.continue_from(self.step)

    def _announce(self) -> None:
        plan = self.plan
        data = f"a synthetic set of {plan.dataset.name}" if plan.synthetic else plan.dataset.name
        size = f"{len(plan.batches.members):,} examples, {plan.steps:,} steps"
        for line in (
            f"{self.task.label} on {data}: {size}, on {self.settings.device}.",
            *self.task.notices(),
        ):
            self._emit(Notice(line))
        if self.withholds_scores:
            self._emit(Notice(SCORES_WITHHELD))

    def _seconds(self) -> dict[str, float]:
        return {phase: self.stopwatch.seconds[phase] for phase in self.phases}

    def _summary(self) -> dict[str, Any]:
        plan = self.plan
        return {
            "format": FORMAT,
            "kind": KIND,
            "task": self.settings.task,
            "versions": versions(),
            "backend": backend_name(plan.compute.device),
            "threads": torch.get_num_threads(),
            "model": self.task.label,
            "file": self.task.file,
            "steps": plan.steps,
            "backward_seconds": self.stopwatch.seconds["backward"],
            "seconds": self._seconds(),
            "privacy": None,
            "synthetic_set": plan.synthetic,
            "data": plan.describe_data(),
        }
