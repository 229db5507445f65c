"""Evaluate a stored set: as its run did, or with other networks, recipes or data."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from fedglad.config import evaluate as names
from fedglad.config.data import SIDES
from fedglad.config.distill import DistillSettings
from fedglad.config.names import SPACES
from fedglad.core.compute import Compute, versions
from fedglad.core.errors import InputError
from fedglad.core.files import check_destination, write_json
from fedglad.data.dataset import Dataset
from fedglad.data.loading import load_dataset, load_test_data
from fedglad.data.readers.python import PythonData
from fedglad.distillation.split_backward import Renderer
from fedglad.evaluation.comparison import Candidate, Comparison
from fedglad.evaluation.evaluator import RECIPE, Evaluator
from fedglad.evaluation.metrics import validation_mean
from fedglad.evaluation.probe import LinearProbe
from fedglad.evaluation.sites import site_rows, with_sets, worst_sites
from fedglad.evaluation.tables import FULL, Evaluation, evaluation_rows, without_real_data
from fedglad.evaluation.whitening import Whitening
from fedglad.events import Listener, Notice
from fedglad.privacy.data import is_scored_on_own_data
from fedglad.runs import backbones, hardware
from fedglad.runs.distill.estimate import evaluation_seconds
from fedglad.runs.estimate import Estimate
from fedglad.runs.folder import RunFolder
from fedglad.runs.identity import ROUNDING, fingerprints
from fedglad.runs.manifest import shareable
from fedglad.runs.model_check import checked_format
from fedglad.runs.reading import read_run, run_of
from fedglad.runs.real_data import check_source
from fedglad.runs.result import Result
from fedglad.runs.runner import PartsRunner, Summary
from fedglad.runs.schemas import fitting_together
from fedglad.runs.sets import SetStore
from fedglad.runs.stored import StoredSet
from fedglad.training.augmentation import Augmentation
from fedglad.training.examples import Normalisation
from fedglad.training.timing import Timer
from fedglad.training.trainer import Recipe

FORMAT = 1
KIND = "fedglad evaluation"


@dataclass
class SetEvaluation(PartsRunner):
    """Settings that are not `given` are those of the run that made the set."""

    unit = "trial"

    stored: StoredSet
    given: dict[str, Any]
    plugins: Iterable[str]
    data: PythonData | None
    listener: Listener
    out: Path | None = None
    """The file for the results. Without one, nothing is kept."""
    hard_labels: bool = False
    test_only: bool = False
    zca: bool | None = None

    def __post_init__(self) -> None:
        if self.zca and not self.stored.may_be_whitened:
            raise InputError(
                f"{self.stored.path} holds pixels or fedglad's own images, which are not whitened. "
                "Leave --zca out."
            )
        stored = self.stored = self.stored if self.zca is None else replace(self.stored, whitened=self.zca)
        self.recorded = {k: x for k, x in stored.recorded.items() if not (self.data and k in names.SOURCE)}
        settings = _settings(stored, self.recorded, self.given, self.plugins)
        self.dataset = self._load_data(settings)
        self.comparison = _comparison(settings, self.dataset, stored, self.listener)
        self.evaluator, self.best_by = self.comparison.evaluator, settings.evaluation.best_by
        self.chosen = self._candidate(stored)
        if self.best_by and self.evaluator.validation is None:
            raise InputError(
                "--best-by needs validation data, and the run had none. Give a --round, or a "
                "--data-path that has a validation split which no client trained on."
            )
        if stored.manifest and not self.best_by and self.given.keys().isdisjoint(names.RECIPE):
            with fitting_together(stored.path, KeyError, TypeError, ValueError):
                self.comparison = replace(self.comparison, recorded=_recipes(stored.manifest["evaluation"]))
        _warn(stored, self.dataset, settings, self.listener)

    def estimate(self, dry_run: bool = False) -> Estimate:
        evaluator, compute = self.evaluator, self.evaluator.compute
        timer = Timer(compute, evaluator.training or evaluator.test, compute.jobs)
        earlier = len(self._rounds()) - 1 if self.best_by else 0
        seconds = evaluation_seconds(evaluator, timer, len(self.stored.images), earlier)
        return Estimate({"evaluation": seconds}, hardware.peak_bytes(compute.device))

    def preview(self) -> Result:
        self.summary, self.files = self._summary({}), list[Path]()
        return self.result()

    def execute(self) -> None:
        if self.out is None:
            self.summary, self.files = self.work(), []
            return
        beside, private = self.out.parent, self.stored.manifest.get("privacy")
        place = RunFolder(run_of(self.stored.path) or beside).make_outside() if private else beside
        self.folder = place / f"{self.out.name}.trials"
        self.comparison = replace(self.comparison, answer=lambda job, here: self.part(job.digest(), here))
        super().execute()
        with suppress(OSError):  # the folder may hold something else
            (self.folder / ".lock").unlink(missing_ok=True)
            self.folder.rmdir()

    def identity(self) -> dict[str, Any]:
        """A trial's own digest covers the set."""
        settings, whitened = self.evaluator.settings, self.stored.whitened
        deciding = settings.flat(set(names.FLAGS) - ROUNDING)
        return {"settings": deciding, "data": fingerprints(self.dataset, settings), "whitened": whitened}

    def work(self) -> Summary:
        if self.best_by:
            *_, self.chosen = max(map(self._validated, self._rounds()))
        return self._summary(self.comparison.results(self.chosen))

    def finish(self, summary: Summary) -> None:
        assert self.out is not None
        self.summary, self.files = summary, save_results(summary, self.stored.path, self.out)
        self.forget_parts()

    def result(self) -> Result:
        summary, folder = self.summary, self.files[0].parent if self.files else Path()
        tables = {"evaluation": evaluation_rows(summary["evaluation"]), "sites": site_rows(summary["sites"])}
        return Result(summary, folder, list(self.dataset.classes), tables, self.files)

    def _load_data(self, settings: DistillSettings) -> Dataset:
        stored, manifest = self.stored, self.stored.manifest
        if self.data is None:
            check_source(stored, settings.data)
        remote = self.recorded.get("engine") == "flower" or self.recorded.get("contributions")
        if self.test_only or (remote and self.given.keys().isdisjoint(names.SOURCE)):
            dataset = load_test_data(settings.data, self.listener, manifest.get("classes", ()), self.data)
        else:
            private = bool(manifest.get("privacy"))
            dataset = load_dataset(settings.data, self.listener, self.data, private=private)
        coloured = manifest and stored.images.images.shape[1] == 3  # one site of a colour run may be grey
        return dataset.in_colour() if coloured else dataset

    def _candidate(self, one: StoredSet) -> Candidate:
        evaluator = self.evaluator
        images = one.for_dataset(self.dataset, evaluator.compute.device, self.listener)
        number = one.manifest.get("provenance", {}).get("round")
        if self.hard_labels:
            return Candidate(replace(images, soft_labels=None), number)
        if images.soft_labels is None or not one.teacher or one.classes != self.dataset.classes:
            return Candidate(images, number)
        spec = names.evaluation_settings(self.recorded, {}, self.plugins).network.spec(evaluator.shape[1])
        (teacher := evaluator.network(spec, evaluator.seed)).load_state_dict(one.teacher)
        return Candidate(images, number, teacher)

    def _rounds(self) -> list[int]:
        """Those whose sets differ."""
        store, relabelled = SetStore(self.stored.path), self.stored.teacher and not self.hard_labels
        return store.rounds() if relabelled else store.making_rounds()

    def _validated(self, number: int) -> tuple[float, int, Candidate]:
        """How well a round's set does on validation data, under the pool's first architecture."""
        figure, spec = str(self.best_by), self.evaluator.pool[0]
        client = self.stored.manifest["provenance"]["client"]
        candidate = self._candidate(read_run(self.stored.path, number, client))
        scores = self.comparison.scores(candidate, [spec])
        if (value := validation_mean(scores[spec.label], figure, self.dataset.classes)) is None:
            raise InputError(f"The validation data lacks the classes for {figure}. Choose another --best-by.")
        self.listener(Notice(f"Round {number}: {figure} {value:.1%} on validation data"))
        return value, number, replace(candidate, scores=scores)

    def _summary(self, evaluation: Evaluation) -> Summary:
        stored, dataset, images = self.stored, self.dataset, self.chosen.images
        doubtful = self.zca is None and stored.may_be_whitened and not stored.whitened
        named = {site.name: {"held_out": site.held_out is not None} for site in dataset.sites}
        return {
            "format": FORMAT,
            "kind": KIND,
            "versions": versions(),
            "threads": torch.get_num_threads(),
            "settings": shareable(self.evaluator.settings.flat(include=set(names.FLAGS), exclude_none=True)),
            "data": {
                "name": dataset.name,
                "classes": list(dataset.classes),
                "test_images": len(dataset.test),
                "set_aside": is_scored_on_own_data(dataset),
            },
            "privacy": stored.manifest.get("privacy"),
            "synthetic_images": len(images.labels),
            "synthetic_set": {
                "round": self.chosen.round,
                "client": stored.manifest.get("provenance", {}).get("client"),
                "tiles": images.tiles,
                "soft_labels": images.soft_labels is not None,
                "whitened": None if doubtful else stored.whitened,
            },
            "evaluation": evaluation,
            "sites": (sites := with_sets(named, evaluation)),
            "worst_site": worst_sites(sites),
        }


def _settings(
    stored: StoredSet, recorded: dict[str, Any], given: dict[str, Any], plugins: Iterable[str]
) -> DistillSettings:
    side = stored.images.images.shape[2]
    if side in SIDES and not given.keys().isdisjoint(names.SOURCE):
        recorded = recorded | {"res": side}
    if recorded.get("device") != "cpu":  # this machine may lack the run's GPU
        recorded = recorded | {"device": "auto"}
    settings = names.evaluation_settings(recorded, given, plugins)
    if settings.evaluation.eval_mode.strip().lower() == "none":
        raise InputError("--eval-mode none leaves nothing to evaluate. Name a pool or some models.")
    if settings.evaluation.initial_control and not stored.manifest:
        raise InputError(f"{stored.path} does not say how its images began. Leave --initial-control out.")
    Augmentation.parse(settings.training.augmentation, flip=True)
    if stored.manifest:
        backbones.check_pool(settings, stored.manifest["provenance"].get("backbones", {}))
    return settings


def _comparison(
    settings: DistillSettings, dataset: Dataset, stored: StoredSet, listener: Listener
) -> Comparison:
    device = hardware.choose_device(settings.compute.device)
    normalisation = Normalisation(dataset.mean, dataset.std, device)
    if stored.whitened:
        normalisation = Whitening(dataset.train.images, device)
    image_format = checked_format(settings, dataset, normalisation)
    compute = Compute(device, settings.compute.precision, hardware.choose_jobs(settings, device, 0.0))
    settings = settings.but(device=str(device), jobs=compute.jobs)
    renderer = None
    if settings.evaluation.initial_control:
        space = SPACES.load(settings.prior.space).build(settings, dataset, image_format, compute, listener)
        chunk = 1 if settings.prior.sg_batch == "auto" else settings.prior.sg_batch
        renderer = Renderer(space, device, chunk, stored.images.tiles)
    evaluator = Evaluator.of(settings, compute, dataset, normalisation)
    return Comparison(evaluator, listener, renderer, tunes=not stored.manifest.get("privacy"))


def _recipes(evaluation: Evaluation) -> dict[tuple[str, bool], Recipe | LinearProbe]:
    """The recorded ones, so that a set scores as it did even after the defaults change."""
    rows = {(label, False): row for label, row in evaluation.items()}
    rows |= {(label, True): row[FULL] for label, row in evaluation.items() if FULL in row}
    return {key: RECIPE.validate_python(row["recipe"]) for key, row in rows.items()}


def _warn(stored: StoredSet, dataset: Dataset, settings: DistillSettings, listener: Listener) -> None:
    if not stored.manifest:
        return
    provenance = stored.manifest["provenance"]
    if provenance["data"] != dataset.name:
        listener(Notice(f"The set was made from {provenance['data']}, and is tested on {dataset.name}."))
    if (prepared := stored.manifest.get("preprocessing")) != dataset.preprocessing:
        listener(Notice(f"The set stands for: {prepared} It is tested on: {dataset.preprocessing}"))
    if "groups" in provenance.get("paths_left_out", ()) and settings.data.groups is None:
        listener(Notice("The run's splits followed --groups. Without it, test images may have made the set."))
    if stored.manifest["privacy"] and len(dataset.train):
        listener(Notice("The set is private, but the controls of real images are outside its guarantee."))


def save_results(results: dict[str, Any], source: Path, out: Path) -> list[Path]:
    """Of a private set, `out` gets only what the guarantee covers, and a file outside it gets it all."""
    covered = results
    if results["privacy"] and results["data"]["set_aside"]:  # those images may have chosen the round too
        covered = results | {"evaluation": {}, "sites": {}, "worst_site": {}, "synthetic_set": None}
        covered["data"] = results["data"] | {"test_images": None}
    elif results["privacy"]:
        covered = results | {"evaluation": without_real_data(results["evaluation"])}
    write_json(out, covered)
    if covered == results:
        return [out]
    whole = RunFolder(run_of(source) or out.parent).make_outside() / f"evaluation-{out.name}"
    check_destination(whole, KIND)
    write_json(whole, results)
    return [out, whole]
