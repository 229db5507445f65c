"""Carry out a plan, or what is left of it, and write its run folder."""

import shlex
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedglad.core.compute import versions
from fedglad.core.errors import RunError
from fedglad.core.files import write_json
from fedglad.core.meter import Meter
from fedglad.core.records import Record
from fedglad.events import Event, Listener, Measurement, Notice
from fedglad.federation.clients import is_full_disk
from fedglad.federation.engines.base import Engine
from fedglad.federation.engines.local import LocalEngine
from fedglad.federation.loop import Outcome, run_rounds
from fedglad.privacy.data import SCORES_WITHHELD
from fedglad.runs import backbones
from fedglad.runs.distill.books import Books
from fedglad.runs.distill.plan import Plan
from fedglad.runs.distill.selection import SetSelection
from fedglad.runs.distill.workload import images_in_round
from fedglad.runs.folder import FORMAT, RunFolder
from fedglad.runs.report.page import report_run
from fedglad.runs.report.tensorboard import TensorBoardLog
from fedglad.runs.sets import SetStore
from fedglad.training.examples import Examples, Normalisation
from stylegan_xl.ops import backend_name

REAL_EXAMPLES_PER_IMAGE_STEP = 2
"""For the progress bar: a step on one image takes about as long as a round's work on this many examples."""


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


StartEngine = Callable[[Plan, Books], AbstractContextManager[Engine]]


def start_locally(plan: Plan, books: Books) -> AbstractContextManager[Engine]:
    return nullcontext(
        LocalEngine(plan.method, plan.sources(books.journals), books.checkpoints, books.log_error)
    )


class Run:
    def __init__(self, plan: Plan, listener: Listener, start_engine: StartEngine = start_locally) -> None:
        self.plan, self.settings, self._listener = plan, plan.settings, listener
        self._start_engine = start_engine

    def execute(self) -> Result:
        settings = self.settings
        self.folder = RunFolder.create(settings.out, settings.logdir, settings.method, settings.resume)
        self._board = TensorBoardLog(self.folder.path, settings.tensorboard)
        with self.folder, self._resumable():
            self.books = Books(self.plan, self.folder, self._emit)
            if self.books.open(self._listener):
                with self._board, self._start_engine(self.plan, self.books) as engine:
                    self._work(engine)
            return self._result()

    def _work(self, engine: Engine) -> None:
        books, plan = self.books, self.plan
        if plan.method.distils and self.settings.space == "wp":
            backend_name(plan.context.compute.device)  # in a client's turn, compiling would look like a hang
        if books.withholds_scores:
            self._emit(Notice(SCORES_WITHHELD))
            plan = _choosing_nothing(plan)
        selection = SetSelection(plan, self.folder, self._emit, partial(self._spread, engine))
        self._seconds, self._since = self.folder.read_seconds(), time.monotonic()
        for outcome in self._rounds(engine, plan.evaluator.validation):
            scores = self._record(outcome, selection)
            selection.consider(outcome)
            books.pin(outcome, selection.best_origins())
            if outcome.state.images is not None:
                write_json(self.folder.progress, self._summary(engine, outcome) | self._last_set(outcome))
        self._clock("rounds")
        selected = selection.conclude()
        self._clock("evaluation")
        backbones.save_model(
            plan.context.network(outcome.state.weights), self.folder.path, plan.dataset.classes
        )
        facts, figures = self._summary(engine, outcome), self._figures(scores)
        summary = full = facts | figures | selected.summary
        if books.withholds_scores:
            summary = full | dict.fromkeys(figures) | {"server_models": {}, "evaluation": {}}
        report_run(self.folder, summary, self._emit)
        self.folder.write_summary(summary, full)
        books.close(outcome, selection.best_origins())

    def _rounds(self, engine: Engine, validation: Examples | None) -> Iterator[Outcome]:
        """The round that was restored, since its set may not be stored yet, and then each new one."""
        plan, after = self.plan, self.books.restored
        if after is not None:
            yield after
        numbers = range(after.number + 1 if after else 1, self.settings.rounds + 1)
        images = [images_in_round(plan, number) if plan.clients else 0 for number in numbers]
        per_image = REAL_EXAMPLES_PER_IMAGE_STEP * self.settings.iterations
        work = [sum(plan.context.client_sizes) + per_image * count for count in images]
        meter = Meter.start("Rounds", self._listener)
        yield from run_rounds(
            plan.method, engine, self.books.checkpoints, meter.split(work), after, self._emit, validation
        )
        meter.close()

    def _spread(self, engine: Engine, jobs: list[Record], costs: list[float], meter: Meter) -> list[Record]:
        """Evaluations run wherever the engine has room, and those that are done outlast an interruption."""

        def answer(job: Record, part: Meter) -> Record:
            here = partial(self.plan.evaluator.run_trial, job, part)
            result = self.books.evaluation(job, partial(engine.evaluate, job, here))
            part.fill()
            return result

        tasks = [partial(answer, *pair) for pair in zip(jobs, meter.split(costs), strict=True)]
        return self.plan.context.compute.run(tasks, costs, engine.processes)

    def _record(self, outcome: Outcome, selection: SetSelection) -> dict[str, Any]:
        """Score the server's models, and report the round."""
        context, images = self.plan.context, outcome.state.images
        specs = {spec.label: spec for spec in (context.model, *selection.specs)}
        scores = {
            label: self.plan.evaluator.score(context.network(weights, specs[label]))
            for label, weights in outcome.state.models.items()
        }
        self._clock("rounds")
        values = {
            "round": outcome.number,
            "clients": outcome.clients,
            "accuracy": scores,
            "synthetic_images": 0 if images is None else len(images.images),
            "upload_bytes": outcome.upload_bytes,
        }
        trained = outcome.clients if self.plan.method.trains_locally else []
        pooled = len(self.plan.method.training_images(outcome.state) or ())
        if kept := context.kept(outcome.number, trained, pooled):
            values["keep"] = kept
        privacy = self.books.privacy()
        values |= {"epsilon": privacy["epsilon"]} if privacy else {"seconds": self._seconds["rounds"]}
        self._emit(Measurement("round", values))
        return scores

    def _clock(self, work: str) -> None:
        now = time.monotonic()
        self._seconds[work] += now - self._since
        self._since = now
        self.folder.write_seconds(self._seconds, self.books.private)

    def _summary(self, engine: Engine, last: Outcome) -> dict[str, Any]:
        context, dataset = self.plan.context, self.plan.dataset
        return {
            "format": FORMAT,
            "versions": versions(),
            "method": self.settings.method,
            "engine": engine.kind,
            "backend": backend_name(context.compute.device),
            "device": self.settings.device,
            "precision": self.settings.precision,
            "threads": torch.get_num_threads(),
            "rounds": last.number,
            "global_model": context.model.label,
            "backbones": backbones.digests(self.settings),
            "upload_bytes": last.total_upload_bytes,
            "left_out": [asdict(absence) for absence in last.absences],
            "privacy": self.books.privacy(),
            "data": {
                "name": dataset.name,
                "classes": list(dataset.classes),
                "mean": list(dataset.mean),
                "std": list(dataset.std),
                "preprocessing": dataset.preprocessing,
            },
        } | ({} if self.books.private else {"seconds": self._seconds})

    def _figures(self, scores: dict[str, Any]) -> dict[str, Any]:
        """The summary's scores of the server's models."""
        own = scores[self.plan.context.model.label]
        return {
            "global_accuracy": own["test"],
            "global_balanced_accuracy": own["balanced_test"],
            "global_validation_accuracy": own["validation"],
            "figure": self.plan.evaluator.figure,
            "server_models": {label: score["test"] for label, score in scores.items()},
        }

    def _last_set(self, last: Outcome) -> dict[str, Any]:
        """What an export needs to know of it, should the run stop here."""
        images = last.state.images
        assert images is not None
        described = {"best_round": last.number, "tiles": images.tiles, "clamped": self.settings.clamp}
        return {"synthetic_images": len(images.labels), "synthetic_set": described, "evaluation": {}}

    def _result(self) -> Result:
        summary, path, dataset = self.folder.read_summary(), self.folder.path, self.plan.dataset
        if not summary["synthetic_set"]:
            return Result(torch.empty(0, *self.plan.context.shape), torch.empty(0).long(), summary, path)
        best = SetStore(path).load(summary["synthetic_set"]["best_round"]).images
        pixels = Normalisation(dataset.mean, dataset.std).undo(best.images)
        return Result(pixels.clamp(0, 1) if self.settings.clamp else pixels, best.labels, summary, path)

    @contextmanager
    def _resumable(self) -> Iterator[None]:
        advice = f"continue with --out {shlex.quote(str(self.folder.path))} --resume"
        try:
            yield
        except KeyboardInterrupt:
            self._listener(Notice(f"Stopped. What was finished is kept: {advice}"))
            raise
        except Exception as error:
            if not is_full_disk(error):
                raise
            raise RunError(
                f"There is no space left for {self.folder.path}. Free some, then {advice}"
            ) from error

    def _emit(self, event: Event) -> None:
        shared: Event | None = event
        if isinstance(event, Measurement) and self.books.withholds_scores:
            self.folder.log(event, outside=True)
            shared = replace(event, values=event.values | {"accuracy": {}}) if event.name == "round" else None
        if shared is not None:
            self.folder.log(shared)
            self._board(shared)
        self._listener(event)


def _choosing_nothing(plan: Plan) -> Plan:
    """For all that would choose by held-out data, when that is private. The last round is then the best."""
    settings = plan.settings.but(eval_it=0, best_by=None)
    plan = plan.within(replace(plan.context, settings=settings))
    return replace(plan, evaluator=replace(plan.evaluator, validation=None))
