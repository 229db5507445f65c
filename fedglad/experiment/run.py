"""Carry out a plan, and write its run folder."""

import time
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedglad.config.files import write_config
from fedglad.data.partition import save_partition
from fedglad.events import Event, Listener, Measurement, Notice
from fedglad.experiment.assessment import Assessment, Candidate
from fedglad.experiment.plan import Plan
from fedglad.experiment.workload import images_in_round
from fedglad.federation.checkpoints import Checkpoints
from fedglad.federation.engines.local import LocalEngine
from fedglad.federation.loop import Outcome, run_rounds
from fedglad.meter import Meter
from fedglad.runs.folder import BEST, FORMAT, RunFolder, round_tag
from fedglad.training.examples import ImageSet
from stylegan_xl.ops import backend_name

REAL_EXAMPLES_PER_IMAGE = 30
"""For the progress bar: distilling one image takes about as long as a round's work on this many examples."""


@dataclass(frozen=True)
class Result:
    """A finished run."""

    images: Tensor
    """The set that was evaluated and that `fedglad export` writes: float32, N×C×H×W, 0 black and 1 white.

    N is 0 for a method that makes no images.
    """
    labels: Tensor
    summary: dict[str, Any]
    """The content of summary.json."""
    folder: Path


class Run:
    def __init__(self, plan: Plan, listener: Listener) -> None:
        self.plan, self.settings, self._listener = plan, plan.settings, listener
        self.folder = RunFolder.create(self.settings.out, self.settings.logdir, self.settings.method)
        self.assessment = Assessment(plan, self._emit)
        self.rounds: list[dict[str, Any]] = []
        self._started = time.monotonic()

    def execute(self) -> Result:
        write_config(self.folder.config, self.settings)
        save_partition(self.folder.partition, self.plan.dataset, self.plan.clients, self.settings)
        self._federate()
        federated = time.monotonic()
        best = self.assessment.best
        if best is not None:
            self._save(best.images, BEST)
        elif self.plan.method.distils:
            self._emit(Notice("No client that was asked had a class to distil. Raise --frac or --budget."))

        evaluation = self.assessment.conclude()
        seconds = {"rounds": federated - self._started, "evaluation": time.monotonic() - federated}
        summary = self._summary(best) | {"evaluation": evaluation, "seconds": seconds}
        self.folder.write_summary(summary)
        if best is None:
            return Result(
                torch.empty(0, *self.plan.context.shape), torch.empty(0).long(), summary, self.folder.path
            )
        pixels = self.plan.training_data.normalisation.undo(best.images.images).cpu()
        return Result(
            pixels.clamp(0, 1) if self.settings.clamp else pixels,
            best.images.labels,
            summary,
            self.folder.path,
        )

    def _federate(self) -> None:
        plan, numbers = self.plan, range(1, self.settings.rounds + 1)
        checkpoints = Checkpoints(self.folder.checkpoints, self.settings.force_save)
        engine = LocalEngine(plan.method, [plan.source(k) for k in range(len(plan.clients))], checkpoints)
        meter = Meter.start("Rounds", self._emit)
        work = [len(plan.training_data) + REAL_EXAMPLES_PER_IMAGE * images_in_round(plan, n) for n in numbers]
        for outcome in run_rounds(plan.method, engine, checkpoints, meter.split(work)):
            self._record(outcome)
            self.assessment.consider(outcome)
        meter.close()

    def _record(self, outcome: Outcome) -> None:
        context, images = self.plan.context, outcome.state.images
        specs = {spec.label: spec for spec in (context.model, *self.assessment.specs)}
        scores = {
            label: asdict(self.plan.judge.score(context.network(weights, specs[label])))
            for label, weights in outcome.state.models.items()
        }
        self.rounds.append(
            {
                "round": outcome.number,
                "clients": outcome.clients,
                "accuracy": scores,
                "synthetic_images": 0 if images is None else len(images.images),
                "upload_bytes": outcome.upload_bytes,
                "seconds": time.monotonic() - self._started,
            }
        )
        self._emit(Measurement("round", self.rounds[-1]))
        if images is not None:
            self._save(images, round_tag(outcome.number))

    def _save(self, images: ImageSet, tag: str) -> None:
        self.folder.save_set(images, tag)
        try:
            self.folder.save_grid(images, self.plan.training_data.normalisation, tag)
        except (OSError, ValueError, MemoryError) as error:  # a picture is not worth a run
            self._emit(Notice(f"Could not draw {self.folder.grid(tag)}: {error}. The tensors are saved."))

    def _summary(self, best: Candidate | None) -> dict[str, Any]:
        context, dataset, last = self.plan.context, self.plan.dataset, self.rounds[-1]["accuracy"]
        return {
            "format": FORMAT,
            "versions": {"fedglad": version("fedglad"), "torch": str(torch.__version__)},
            "method": self.settings.method,
            "backend": backend_name(context.compute.device),
            "device": self.settings.device,
            "precision": self.settings.precision,
            "threads": torch.get_num_threads(),
            "rounds": len(self.rounds),
            "global_model": context.model.label,
            "global_accuracy": last[context.model.label]["test"],
            "global_validation_accuracy": last[context.model.label]["validation"],
            "server_models": {label: score["test"] for label, score in last.items()},
            "upload_bytes": sum(entry["upload_bytes"] for entry in self.rounds),
            "privacy": None,
            "data": {
                "name": dataset.name,
                "classes": list(dataset.classes),
                "mean": list(dataset.mean),
                "std": list(dataset.std),
                "preprocessing": dataset.preprocessing,
            },
            "synthetic_images": 0 if best is None else len(best.images.images),
            "synthetic_set": best
            and {
                "best_round": best.round,
                "rounds": sorted({origin.round for origin in best.origins}),
                "tiles": best.images.tiles,
                "soft_labels": best.images.soft_labels is not None,
                "clamped": self.settings.clamp,
            },
        }

    def _emit(self, event: Event) -> None:
        self.folder.log(event)
        self._listener(event)
