"""A distillation's own work: its rounds, and then the evaluation of its best set."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cached_property, partial
from typing import Any

import torch

from fedglad.config import migration
from fedglad.config.distill import DistillSettings
from fedglad.config.files import read_config
from fedglad.core.checkpoints import ROUNDS, CheckpointStore
from fedglad.core.errors import InputError
from fedglad.core.files import write_json
from fedglad.core.meter import Meter
from fedglad.core.records import Record
from fedglad.data.partition import save_partition
from fedglad.evaluation.sites import site_rows, without_scores
from fedglad.evaluation.tables import evaluation_rows
from fedglad.events import Listener, Measurement, Notice
from fedglad.federation.checkpoints import Checkpoints, stored_state
from fedglad.federation.engines.base import Engine
from fedglad.federation.engines.local import LocalEngine
from fedglad.federation.loop import Outcome, run_rounds
from fedglad.federation.state import Origin
from fedglad.privacy.mechanism import Mechanism
from fedglad.runs import backbones, schemas
from fedglad.runs.distill.estimate import estimate
from fedglad.runs.distill.introduction import introduction
from fedglad.runs.distill.ledgers import ClientLedgers
from fedglad.runs.distill.plan import Plan
from fedglad.runs.distill.restoring import restored_outcome
from fedglad.runs.distill.selection import SetSelection
from fedglad.runs.distill.sites import score_sites
from fedglad.runs.estimate import Estimate
from fedglad.runs.experiment import Experiment
from fedglad.runs.folder import RunFolder
from fedglad.runs.identity import fingerprints
from fedglad.runs.report.page import report_run
from fedglad.runs.result import Classifier, Result, existing
from fedglad.runs.runner import Summary
from fedglad.runs.sets import SetStore
from fedglad.training.examples import Examples, Normalisation

REAL_EXAMPLES_PER_IMAGE_STEP = 2
"""For the progress bar: a step on one image takes about as long as a round's work on this many examples."""


class Distillation(Experiment[DistillSettings]):
    """Its clients run in this process. A subclass reaches them through another `engine`."""

    unit = "round"
    spent: Sequence[dict[str, Mechanism]] = ()
    """By each client, if that was before the run."""

    def __init__(self, plan: Plan, listener: Listener) -> None:
        settings, private = plan.settings, plan.settings.privacy.epsilon is not None
        super().__init__(settings.federation.method, settings, plan.dataset, private, listener)
        self.plan, self.length = plan, settings.federation.rounds
        self._restored: Outcome | None = None
        self._standing: set[int] = set()
        """The rounds behind a finished result, which stands until a newer one replaces it."""

    def introduce(self) -> None:
        self.listener(Notice(introduction(self.plan)))

    def estimate(self, dry_run: bool = False) -> Estimate | None:
        out = self.settings.output.out
        finished = out and RunFolder(out).summary.is_file()
        return None if finished and not dry_run else estimate(self.plan, dry_run)

    def execute(self) -> None:
        """The generator is fetched after the estimate, which may put the user off, and before any writing."""
        self.plan = self.plan.with_real_generator(self.listener)
        super().execute()

    def result(self) -> Result:
        """It is read back from the folder, since the run may have been finished already."""
        folder, dataset, context = self.folder, self.dataset, self.plan.context
        summary = folder.read_summary()
        images, labels = torch.empty(0, *context.shape), torch.empty(0).long()
        if summary["synthetic_set"]:
            best = SetStore(folder.path).load(summary["synthetic_set"]["best_round"]).images
            images, labels = Normalisation(dataset.mean, dataset.std).undo(best.images), best.labels
        state = stored_state(folder.checkpoints, summary["rounds"], None)
        weights = state.parts.get(f"model/{context.model.label}")  # the checkpoints may have been deleted
        rounds = [
            {"round": line["round"]}
            | line["accuracy"].get(context.model.label, {})
            | {key: line[key] for key in ("synthetic_images", "upload_bytes", "epsilon") if key in line}
            for line in folder.measurements("round")
        ]
        return Result(
            summary,
            folder.path,
            list(dataset.classes),
            {
                "rounds": rounds,
                "evaluation": evaluation_rows(summary["evaluation"]),
                "sites": site_rows(summary.get("sites", {})),
            },
            existing(folder.path, "summary.json", "report.html", "images_best.pt", "images_best.png"),
            Classifier(context.network(weights), dataset.mean, dataset.std) if weights else None,
            images.clamp(0, 1) if self.settings.prior.clamp else images,
            labels,
        )

    def engine(self) -> Engine:
        sources = self.plan.sources(self.ledgers.journals)
        return LocalEngine(self.plan.method, sources, self.checkpoints, self.ledgers.log_error)

    @cached_property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.folder.checkpoints, self.settings.output.force_save, self.emit)

    def fingerprints(self) -> dict[str, str]:
        return fingerprints(self.plan.dataset, self.settings)

    def extension(self, then: dict[str, Any]) -> dict[str, Any]:
        if then["rounds"] == self.length:
            return {}
        if self.private:
            raise InputError(
                f"--rounds cannot change from {then['rounds']} in a private run: its budget was shared "
                "out over that many. Leave --rounds out, or start a new run, whose ε adds to this one's."
            )
        return {"rounds": self.length, "schedule_rounds": then["schedule_rounds"] or then["rounds"]}

    def is_finished(self) -> bool:
        if self.folder.summary.is_file():
            summary = schemas.checked(self.folder.read_summary(), schemas.Summary, self.folder.summary)
            self._standing = {summary["rounds"], *(summary["synthetic_set"] or {}).get("rounds", ())}
        return self.length == max(self._standing, default=0)

    def begin(self) -> None:
        self.ledgers = ClientLedgers(self.plan.context, self.folder, new=True, spent=self.spent)
        if self.plan.clients:
            path = self.folder.place("partition.json", self.private)
            save_partition(path, self.plan.dataset, self.plan.clients, self.settings.data)

    def restore(self) -> tuple[int, int]:
        self.ledgers = ClientLedgers(self.plan.context, self.folder, new=False)
        if self.plan.method.distils and migration.is_old(read_config(self.folder.config)):
            method = f"today's --objective {self.settings.fitting.objective}"
            self.emit(
                Notice(f"This run began under release 0.1.0's method. Any further rounds use {method}.")
            )
        if (record := self.checkpoints.latest()) is not None:
            self._restored = restored_outcome(record, self.plan.method, self.folder.path)
        done = self._restored.number if self._restored else 0
        if self.length < (least := max([done, *self._standing])):
            back = f", or {max(self._standing)} for the finished result" if self._standing else ""
            raise InputError(
                f"{self.folder.path} has done {least} rounds, so --rounds cannot be {self.length}. "
                f"Give {least} or more{back}."
            )
        return done, done

    def proceed(self) -> Summary:
        plan, validation = self.plan, self.plan.evaluator.validation
        if self.withholds_scores:  # private held-out data may choose nothing, so the last round is the best
            settings = plan.settings.but(eval_it=0, best_by=None)
            plan, validation = plan.with_context(replace(plan.context, settings=settings)), None
        engine = self.engine()
        selection = SetSelection(plan, self.folder, self.emit, partial(self._trial, engine), engine.processes)
        self._seconds, self._since = self.folder.read_seconds(), time.monotonic()
        for outcome in self._rounds(engine, validation):
            scores = self._record(outcome, selection)
            selection.consider(outcome)
            self._pin(outcome, selection.best_origins())
            if outcome.state.images is not None:
                write_json(self.folder.progress, self._summary(engine, outcome) | self._last_set(outcome))
        self._clock("rounds")
        selected = selection.conclude()
        sites = score_sites(
            selection.comparison, engine, outcome.state.weights, selected.images, selected.evaluation
        )
        self._clock("evaluation")
        model = plan.context.network(outcome.state.weights)
        backbones.save_model(model, self.folder.path, plan.dataset.classes)
        full = self._summary(engine, outcome) | self._figures(scores) | selected.summary | sites
        report_run(self.folder, self.shareable_summary(full), self.emit)
        return full

    def shareable(self, measurement: Measurement) -> Measurement | None:
        if not self.withholds_scores:
            return measurement
        if measurement.name != "round":
            return None
        return Measurement("round", measurement.values | {"accuracy": {}})

    def shareable_summary(self, full: Summary) -> Summary:
        if not self.withholds_scores:
            return full
        scores = ("global_accuracy", "global_balanced_accuracy", "global_validation_accuracy", "figure")
        emptied: Summary = {name: {} for name in ("server_models", "evaluation", "worst_site")}
        return full | dict.fromkeys(scores) | emptied | {"sites": without_scores(full["sites"])}

    def finish(self, summary: Summary) -> None:
        super().finish(summary)
        self.checkpoints.pinned = self._holding_latents
        self.checkpoints.prune(self.length)
        self.ledgers.forget_releases()
        self.checkpoints.forget_evaluations()
        self._real_trials.forget_evaluations()
        with suppress(OSError):
            self._real_trials.folder.rmdir()

    @cached_property
    def _real_trials(self) -> CheckpointStore:
        """For evaluations that tell of real images, which no guarantee covers."""
        return CheckpointStore(self.folder.place("checkpoints", self.private), ROUNDS, self.emit)

    def _pin(self, latest: Outcome, best: list[Origin]) -> None:
        """Keep the checkpoints that hold the latents of the best set and the latest, if they are few."""
        origins = best + latest.state.origins if self.settings.federation.pool == "last" else best[-1:]
        self._holding_latents = {origin.round for origin in origins}
        self.checkpoints.pinned = self._holding_latents | self._standing

    def _rounds(self, engine: Engine, validation: Examples | None) -> Iterator[Outcome]:
        """The round that was restored, since its set may not be stored yet, and then each new one."""
        plan, after = self.plan, self._restored
        if after is not None:
            yield after
        counts = plan.class_counts
        numbers = range(after.number + 1 if after else 1, self.settings.federation.rounds + 1)
        images = [plan.method.images_in(number, counts) for number in numbers]
        per_image = REAL_EXAMPLES_PER_IMAGE_STEP * self.settings.fitting.iterations
        work = [sum(plan.context.client_sizes) + per_image * count for count in images]
        meter = Meter.start("Rounds", self.listener)
        yield from run_rounds(
            plan.method, engine, self.checkpoints, meter.split(work), after, self.emit, validation
        )
        meter.close()

    def _trial(self, engine: Engine, job: Record, here: Callable[[], Record]) -> Record:
        """From a checkpoint, or else from wherever the engine has room."""
        store = self._real_trials if job.values["real"] or self.withholds_scores else self.checkpoints
        return store.evaluation(job.digest(), partial(engine.evaluate, job, here))

    def _record(self, outcome: Outcome, selection: SetSelection) -> dict[str, Any]:
        """Score the server's models, and report the round."""
        context, images = self.plan.context, outcome.state.images
        specs = {spec.label: spec for spec in (context.model, *selection.specs)}
        scores = {
            label: self.plan.evaluator.score(context.network(weights, specs[label]))
            for label, weights in outcome.state.models.items()
            if len(self.plan.evaluator.test)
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
        privacy = self.ledgers.summary()
        values |= {"epsilon": privacy["epsilon"]} if privacy else {"seconds": self._seconds["rounds"]}
        self.emit(Measurement("round", values))
        return scores

    def _clock(self, work: str) -> None:
        now = time.monotonic()
        self._seconds[work] += now - self._since
        self._since = now
        self.folder.write_seconds(self._seconds, self.private)

    def _summary(self, engine: Engine, last: Outcome) -> dict[str, Any]:
        own = {
            "method": self.settings.federation.method,
            "engine": engine.kind,
            "rounds": last.number,
            "global_model": self.plan.context.model.label,
            "backbones": backbones.digests(self.settings),
            "upload_bytes": last.total_upload_bytes,
            "left_out": [asdict(absence) for absence in last.absences],
            "privacy": self.ledgers.summary(),
            "data": self.plan.dataset.described(),
        }
        return self.facts(self.plan.backend()) | own | ({} if self.private else {"seconds": self._seconds})

    def _figures(self, scores: dict[str, Any]) -> dict[str, Any]:
        """The summary's scores of the server's models."""
        own = scores.get(self.plan.context.model.label, {})
        return {
            "global_accuracy": own.get("test"),
            "global_balanced_accuracy": own.get("balanced_test"),
            "global_validation_accuracy": own.get("validation"),
            "figure": self.plan.evaluator.figure,
            "server_models": {label: score["test"] for label, score in scores.items()},
        }

    def _last_set(self, last: Outcome) -> dict[str, Any]:
        """What an export needs to know of it, should the run stop here."""
        images = last.state.images
        assert images is not None
        described = {"best_round": last.number, "tiles": images.tiles, "clamped": self.settings.prior.clamp}
        return {"synthetic_images": len(images.labels), "synthetic_set": described, "evaluation": {}}
