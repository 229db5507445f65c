"""A central training's own work: its steps, with measurements, samples and checkpoints between them."""

import math
import operator
import pkgutil
import time
from dataclasses import replace
from functools import cached_property
from typing import Any

import safetensors.torch

from fedglad.config.train import KIND, TrainSettings
from fedglad.core.checkpoints import STEPS, CheckpointStore
from fedglad.core.errors import InputError
from fedglad.core.interrupts import interrupts_deferred
from fedglad.core.records import Record
from fedglad.events import Listener, Measurement, Notice, Progress, ignore
from fedglad.runs.estimate import Estimate
from fedglad.runs.experiment import Experiment
from fedglad.runs.grids import save_grid
from fedglad.runs.hardware import peak_bytes
from fedglad.runs.result import Classifier, Result, existing
from fedglad.runs.runner import Summary
from fedglad.runs.schemas import UNPACKING_ERRORS, fitting_together
from fedglad.training.tasks.base import GenerativeTask, Task
from fedglad.training.tasks.classifier import Classification, starting_network
from fedglad.training.tasks.plan import TrainingPlan

PHASES = ("data", "forward", "backward", "evaluation", "other")
SAMPLING = "sampling"
LANDMARKS = 10
"""About so many checkpoints over the whole run are kept for an audit, besides the last two."""
TIMED_STEPS = 3
"""The quickest counts, since the first also builds kernels."""


class Training(Experiment[TrainSettings]):
    unit = "step"

    def __init__(self, plan: TrainingPlan[Any], listener: Listener) -> None:
        super().__init__(plan.settings.task, plan.settings, plan.dataset, plan.private, listener)
        self.plan, self.length, self.step = plan, plan.steps, 0
        self.checkpoint_every = self.settings.checkpoint_every or plan.evaluate_every
        self._figures: dict[str, Any] | None = None
        """Those of the present weights, if they were measured."""
        self._times: list[float] = []
        if not plan.earlier:  # a task may refuse to start, which must leave no folder behind
            _ = self.task

    @cached_property
    def task(self) -> Task[Any]:
        return pkgutil.resolve_name(self.settings.runner)(self.plan, self.listener)

    @cached_property
    def checkpoints(self) -> CheckpointStore:
        return CheckpointStore(self.folder.checkpoints, STEPS, self.emit)

    def estimate(self, dry_run: bool = False) -> Estimate | None:
        """A real run times its own first steps, since a step that was thrown away would cost privacy."""
        while dry_run and self.step < min(TIMED_STEPS, self.length):
            self._take_step()
        if not self._times:
            return None
        left = self.length - self.step + len(self._times)
        return Estimate({"training": min(self._times) * left}, peak_bytes(self.plan.compute.device))

    def result(self) -> Result:
        """It is read back from the folder, since the run may have been finished already."""
        folder, dataset, model = self.folder, self.dataset, None
        if (weights := folder.path / Classification.file).is_file():
            network = starting_network(self.plan, ignore)
            with fitting_together(folder.path, safetensors.SafetensorError, *UNPACKING_ERRORS):
                network.load_state_dict(safetensors.torch.load_file(weights))
            model = Classifier(network, dataset.mean, dataset.std)
        summary, epochs = folder.read_summary(), list(map(self._row, folder.measurements("epoch")))
        files = existing(folder.path, str(summary.get("file")), "summary.json", "samples.png")
        return Result(summary, folder.path, list(dataset.classes), {"epochs": epochs}, files, model)

    def fingerprints(self) -> dict[str, str]:
        return {"training data": self.plan.fingerprint}

    def begin(self) -> None:
        self.task.enter(self.folder.path)

    def restore(self) -> tuple[int, int]:
        self.task.enter(self.folder.path)
        if record := self.checkpoints.latest():
            with fitting_together(self.folder.path, *UNPACKING_ERRORS):
                self.task.restore(record)
                self.step = range(self.length + 1).index(operator.index(record.values["step"]))
            self.task.stopwatch.seconds.update(self.folder.read_seconds(self._seconds()))
        elif self.checkpoints.numbers():
            raise InputError(
                f"Every checkpoint in {self.folder.checkpoints} is damaged. Restore one, or start a new run."
            )
        stored, self.step = self.step, self.task.continue_from(self.step)
        return self.step, stored + 1

    def proceed(self) -> Summary:
        plan, task = self.plan, self.task
        data = f"a synthetic set of {plan.dataset.name}" if plan.synthetic else plan.dataset.name
        size = f"{len(plan.batches.members):,} examples, {plan.steps:,} steps"
        for line in (f"{task.label} on {data}: {size}, on {self.settings.compute.device}.", *task.notices()):
            self.emit(Notice(line))
        self._save()
        while self.step < self.length:
            with interrupts_deferred(once=True) as interrupts:  # a lost private step is still paid for
                while self.step < self.length and not interrupts:
                    self._advance()
                    if self._due(self.checkpoint_every):
                        self._save()
                if interrupts:
                    self._save()
        own = task.finish(self.folder.path, self._figures or self._measure())
        self._scores = own.keys() - task.unscored
        return self._summary() | own

    def shareable(self, measurement: Measurement) -> Measurement:
        withheld = {"seconds", *(self.plan.held_out if self.withholds_scores else ())}
        return replace(measurement, values={k: x for k, x in measurement.values.items() if k not in withheld})

    def shareable_summary(self, full: Summary) -> Summary:
        if self.withholds_scores:
            full = full | dict.fromkeys(self._scores) | {"data": full["data"] | {"test_images": None}}
        return full | dict.fromkeys(("seconds", "backward_seconds")) if self.private else full

    def _take_step(self) -> None:
        began = time.perf_counter()
        with self.task.stopwatch.phase("other"):
            self.task.step(self.step)
        self.step, self._figures = self.step + 1, None
        if len(self._times) < TIMED_STEPS:
            self._times.append(time.perf_counter() - began)

    def _advance(self) -> None:
        last_timed = len(self._times) == TIMED_STEPS - 1
        self._take_step()
        if last_timed:
            self.listener(Notice(str(self.estimate())))
        self.emit(Progress("Training", self.step, self.length))
        if isinstance(self.task, GenerativeTask) and self._due(self.task.sample_every):
            self._draw(self.task)
        if self._due(self.plan.evaluate_every):
            self._figures = self._measure()

    def _due(self, every: int) -> bool:
        return self.step == self.length or self.step % every == 0

    def _measure(self) -> dict[str, Any]:
        with self.task.stopwatch.phase("evaluation"):
            figures = self.task.measure(self.step)
        position = {"step": self.step, "epoch": math.ceil(self.step / self.plan.batches.per_epoch)}
        self.emit(Measurement("epoch", position | figures | {"seconds": self._seconds()}))
        return figures

    def _draw(self, task: GenerativeTask[Any]) -> None:
        with task.stopwatch.phase(SAMPLING):
            pixels = task.samples()
        name = "samples.png" if self.step == self.length else f"samples_{self.step:08d}.png"
        save_grid(pixels, self.folder.path / name, math.isqrt(len(pixels)))
        self.board.picture("samples", self.folder.path / name, self.step)
        self.emit(Measurement("samples", {"step": self.step, "file": name}))

    def _save(self) -> None:
        with self.task.stopwatch.phase("other"):
            (self.task.state() | Record(values={"step": self.step})).save(self.checkpoints.path(self.step))
        self.folder.write_seconds(self._seconds(), self.private)
        if not self.settings.output.force_save:
            stride = self.checkpoint_every * math.ceil(self.length / self.checkpoint_every / LANDMARKS)
            last_two = self.checkpoints.numbers()[-2:]
            self.checkpoints.keep_only(range(0, self.length, stride), below=last_two[0])

    def _seconds(self) -> dict[str, float]:
        phases = (*PHASES, SAMPLING) if isinstance(self.task, GenerativeTask) else PHASES
        return {phase: self.task.stopwatch.seconds[phase] for phase in phases}

    def _row(self, line: dict[str, Any]) -> dict[str, Any]:
        own = {key: x for key, x in line.items() if isinstance(x, int | float) and key != "format"}
        return own | {
            f"{name}_{key}": x for name in self.plan.held_out for key, x in line.get(name, {}).items()
        }

    def _summary(self) -> Summary:
        return self.facts(self.task.backend()) | {
            "kind": KIND,
            "task": self.settings.task,
            "model": self.task.label,
            "file": self.task.file,
            "steps": self.length,
            "backward_seconds": self.task.stopwatch.seconds["backward"],
            "seconds": self._seconds(),
            "privacy": None,
            "synthetic_set": self.plan.synthetic,
            "data": self.plan.describe_data(),
        }
