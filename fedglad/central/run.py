"""Carry out a training, from its start or its last checkpoint, and write its folder."""

import json
import threading
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from fedglad.central import continuation
from fedglad.central.budget import Budget
from fedglad.central.checkpoints import StepCheckpoints
from fedglad.central.classification import MODEL, Classification
from fedglad.central.plan import TrainingPlan, make_plan
from fedglad.config.files import write_config
from fedglad.config.train import KIND, TrainSettings
from fedglad.errors import InputError, RunError
from fedglad.events import Event, Listener, Measurement, Notice, Progress, ignore
from fedglad.federation.messages import Record
from fedglad.privacy.accounting import epsilon_of
from fedglad.privacy.mechanism import Mechanism
from fedglad.report.tensorboard import TensorBoardLog
from fedglad.runs.folder import FORMAT, RunFolder
from fedglad.runs.reading import fitting_together
from fedglad.training.stopwatch import Stopwatch
from stylegan_xl.ops import backend_name
from stylegan_xl.storage import atomic_path

PHASES = ("data", "forward", "backward", "evaluation", "other")
MODEL_FILE = "model.safetensors"


@dataclass(frozen=True)
class Trained:
    folder: Path
    summary: dict[str, Any]


def run_training(
    settings: TrainSettings, listener: Listener = ignore, stop: threading.Event | None = None
) -> Trained:
    """Train, or continue to. Once `stop` is set, the run writes a checkpoint and raises RunError."""
    earlier = _earlier_run(settings)
    plan = make_plan(settings, listener)
    if earlier:
        continuation.check_settings(earlier, plan.settings)
        continuation.check_data(earlier, plan.fingerprint())
        if earlier.summary.is_file():
            listener(Notice(f"{earlier.path} has finished already."))
            return Trained(earlier.path, earlier.read_summary())
    budget = None
    mechanism = plan.mechanism()
    if mechanism and not settings.no_guarantee:
        budget = Budget.reopen(plan, earlier) if earlier else Budget.declare(plan, mechanism)
        mechanism = budget.mechanism
    with (
        RunFolder.create(settings.out, settings.logdir, "train", settings.resume) as folder,
        TensorBoardLog(folder.path, settings.tensorboard) as board,
    ):

        def emit(event: Event) -> None:
            for listening in (folder.log, board, listener):
                listening(event)

        folder.remove_scratch()
        folder.rewind_log(0)
        return Trained(
            folder.path, _Run(plan, folder, mechanism, budget, emit).execute(stop or threading.Event())
        )


def _earlier_run(settings: TrainSettings) -> RunFolder | None:
    if settings.out is None:
        return None
    folder = RunFolder(settings.out)
    if folder.summary.exists() and not settings.resume:
        raise InputError(f"{folder.path} is not empty, and a run never overwrites. Choose another --out.")
    folder.check(settings.resume)
    return folder if folder.config.is_file() else None


class _Run:
    def __init__(
        self,
        plan: TrainingPlan,
        folder: RunFolder,
        mechanism: Mechanism | None,
        budget: Budget | None,
        emit: Listener,
    ) -> None:
        self.plan, self.settings, self.folder, self.emit = plan, plan.settings, folder, emit
        self.mechanism, self.accounts = mechanism, budget and budget.accounts(folder)
        write_config(folder.config, self.settings)  # after the ledger: a run that has this file has that one
        self.stopwatch = Stopwatch(plan.compute.device)
        self.task = Classification(plan, mechanism, self.stopwatch, emit)
        self.checkpoints = StepCheckpoints(folder.checkpoints)
        self.checkpoint_every = self.settings.checkpoint_every or plan.evaluate_every
        self.fingerprint = plan.fingerprint()
        self.step = 0
        self.lost_steps = 0
        self.figures: dict[str, Any] | None = None
        """Those of the present weights, if they were measured."""

    def execute(self, stop: threading.Event) -> dict[str, Any]:
        self._restore()
        self._announce()
        self._save()
        while self.step < self.plan.steps:
            if stop.is_set():
                self._save()
                raise RunError(
                    f"Stopped after step {self.step:,} of {self.plan.steps:,}. "
                    f"Continue with: fedglad train --resume --out {self.folder.path}"
                )
            with self.stopwatch.phase("other"):
                self._advance()
        summary = self._summary(self.figures or self._measure())
        self._write_model(summary)
        self.folder.write_summary(summary)
        return summary

    def _advance(self) -> None:
        if self.accounts:
            self.accounts.charge_step()
        self.task.step(self.step)
        self.step, self.figures = self.step + 1, None
        self.emit(Progress("Training", self.step, self.plan.steps))
        last = self.step == self.plan.steps
        if last or self.step % self.plan.evaluate_every == 0:
            self.figures = self._measure()
        if last or self.step % self.checkpoint_every == 0:
            self._save()

    def _measure(self) -> dict[str, Any]:
        with self.stopwatch.phase("evaluation"):
            figures = self.task.measure()
        epoch = self.step // self.plan.batches.per_epoch
        values = {"step": self.step, "epoch": epoch, "lr": self.task.rate(self.step - 1), **figures}
        values |= {"epsilon": self._epsilon() if self.accounts else None, "seconds": self._seconds()}
        self.emit(Measurement("epoch", values))
        return figures

    def _save(self) -> None:
        accountant = self.mechanism and [asdict(replace(self.mechanism, count=self.step))]
        position = {"step": self.step, "lost_steps": self.lost_steps, "accountant": accountant}
        self.checkpoints.save(self.step, self.task.state() | Record(values=position))
        continuation.write_notes(self.folder, self.fingerprint, self._seconds())
        if not self.settings.force_save:
            self.checkpoints.thin(self.checkpoint_every, self.plan.steps)

    def _restore(self) -> None:
        if record := self.checkpoints.latest(self.emit):
            with fitting_together(self.folder.path):
                self.task.restore(record)
                self.step, self.lost_steps = record.values["step"], record.values["lost_steps"]
                seconds = continuation.check_data(self.folder, self.fingerprint)
                self.stopwatch.seconds.update({phase: float(seconds.get(phase, 0)) for phase in PHASES})
            self.emit(Notice(f"Resuming after step {self.step:,} of {self.plan.steps:,}."))
        if self.accounts and (lost := self.accounts.steps_paid(self.step) - self.step):
            self.emit(
                Notice(f"{lost:,} later steps were paid for and lost. The run skips them, to keep its ε.")
            )
            self.step, self.lost_steps = self.step + lost, self.lost_steps + lost

    def _announce(self) -> None:
        plan, settings, count = self.plan, self.settings, len(self.plan.batches.members)
        data = f"a synthetic set of {plan.dataset.name}" if plan.synthetic else plan.dataset.name
        lines = [f"{plan.label} on {data}: {count:,} examples, {plan.steps:,} steps, on {settings.device}."]
        if mechanism := self.mechanism:
            lines.append(
                f"Lots at q = {mechanism.rate:.4g}, clipped to {settings.max_grad_norm:g}, with noise "
                f"multiplier {mechanism.noise_multiplier:.4g}."
            )
            if settings.no_guarantee:
                lines.append(
                    f"This run gives NO guarantee, and no ledger counts it: {settings.no_guarantee}."
                )
            elif settings.delta * count >= 1:
                lines.append(
                    f"δ = {settings.delta:g} would let whole examples leak. Keep it below 1/{count}."
                )
        for line in lines:
            self.emit(Notice(line))

    def _epsilon(self) -> float:
        assert self.mechanism
        return epsilon_of([replace(self.mechanism, count=self.step)], self.settings.delta)

    def _seconds(self) -> dict[str, float]:
        return {phase: self.stopwatch.seconds[phase] for phase in PHASES}

    def _privacy(self) -> dict[str, Any] | None:
        if self.mechanism is None:
            return None
        return {
            "guarantee": self.accounts is not None,
            "no_guarantee_because": self.settings.no_guarantee,
            "epsilon": self._epsilon() if self.accounts else None,
            "delta": self.settings.delta,
            "mechanism": asdict(self.mechanism),
            "max_grad_norm": self.settings.max_grad_norm,
            "reduction": self.settings.reduction,
            "lost_steps": self.lost_steps,
            "blocks": self.accounts.describe_blocks(self.settings.delta) if self.accounts else [],
        }

    def _summary(self, figures: dict[str, Any]) -> dict[str, Any]:
        plan, dataset = self.plan, self.plan.dataset
        return {
            "format": FORMAT,
            "kind": KIND,
            "versions": {"fedglad": version("fedglad"), "torch": str(torch.__version__)},
            "backend": backend_name(plan.compute.device),
            "threads": torch.get_num_threads(),
            "model": plan.label,
            "steps": plan.steps,
            "accuracy": figures["test"]["accuracy"],
            "validation_accuracy": figures.get("validation", {}).get("accuracy"),
            "backward_seconds": self.stopwatch.seconds["backward"],
            "seconds": self._seconds(),
            "privacy": self._privacy(),
            "synthetic_set": plan.synthetic and {"privacy": plan.synthetic.manifest.get("privacy")},
            "data": {
                "name": dataset.name,
                "classes": list(dataset.classes),
                "mean": list(dataset.mean),
                "std": list(dataset.std),
                "preprocessing": dataset.preprocessing,
                "examples": len(plan.batches.members),
                "test_images": len(plan.held_out["test"]),
            },
        }

    def _write_model(self, summary: dict[str, Any]) -> None:
        """Under the network's own keys, so that `load_state_dict` takes the file as it is."""
        weights = {name: x.cpu().clone() for name, x in self.task.state().parts[MODEL].items()}
        metadata = {"fedglad": json.dumps({"format": FORMAT, "model": summary["model"]})}
        with atomic_path(self.folder.path / MODEL_FILE) as scratch:
            scratch.write_bytes(safetensors.torch.save(weights, metadata))
