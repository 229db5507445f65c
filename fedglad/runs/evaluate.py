"""Evaluate a stored set: as its run did, or with other networks, recipes or data."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from fedglad.config import evaluate as names
from fedglad.config.data import SIDES
from fedglad.config.distill import DistillSettings
from fedglad.config.files import read_config
from fedglad.config.names import SPACES
from fedglad.core.compute import Compute, versions
from fedglad.core.errors import InputError
from fedglad.core.files import check_destination, write_json
from fedglad.data.dataset import Dataset
from fedglad.data.loading import load_dataset, load_test_data
from fedglad.data.named.sample import SAMPLE_NAME
from fedglad.data.readers.python import PythonData
from fedglad.distillation.spaces.base import ImageFormat
from fedglad.distillation.split_backward import Renderer
from fedglad.evaluation.comparison import Candidate, Comparison
from fedglad.evaluation.evaluator import RECIPE, Evaluator
from fedglad.evaluation.metrics import check_figure, validation_mean
from fedglad.evaluation.probe import LinearProbe
from fedglad.evaluation.sites import with_sets, worst_sites
from fedglad.evaluation.tables import FULL, Evaluation, without_real_data
from fedglad.evaluation.whitening import Whitening
from fedglad.events import Listener, Notice, ignore
from fedglad.privacy.data import is_scored_on_own_data
from fedglad.runs import backbones, hardware
from fedglad.runs.distill.estimate import evaluation_seconds
from fedglad.runs.distill.model_check import check_models
from fedglad.runs.estimate import Estimate, tell_estimate
from fedglad.runs.folder import RunFolder
from fedglad.runs.identity import ROUNDING, fingerprints
from fedglad.runs.manifest import shareable
from fedglad.runs.reading import read_synthetic, run_of
from fedglad.runs.schemas import fitting_together
from fedglad.runs.sets import SetStore
from fedglad.runs.stored import StoredSet
from fedglad.runs.trials import keeping_trials
from fedglad.training.augmentation import Augmentation
from fedglad.training.examples import Normalisation
from fedglad.training.timing import Timer
from fedglad.training.trainer import Recipe

FORMAT = 1
KIND = "fedglad evaluation"


def evaluate_set(
    path: Path,
    given: Mapping[str, Any],
    *,
    round: int | None = None,
    client: int | None = None,
    hard_labels: bool = False,
    test_only: bool = False,
    zca: bool | None = None,
    plugins: Iterable[str] = (),
    data: PythonData | None = None,
    out: Path | None = None,
    dry_run: bool = False,
    listener: Listener = ignore,
) -> dict[str, Any]:
    """The results of the set at `path`. Settings that are not `given` are those of the run that made it.

    If they are bound for a file `out`, finished trials are kept until then, so that none is made twice.
    """
    stored, given = read_synthetic(path, round, client, listener), DistillSettings.respell(given)
    if zca and not stored.may_be_whitened:
        raise InputError(
            f"{path} holds pixels or fedglad's own images, which are not whitened. Leave --zca out."
        )
    stored = stored if zca is None else replace(stored, whitened=zca)
    recorded = read_config(RunFolder(stored.path).config) if stored.origins else stored.settings
    if data is not None:
        recorded = {name: value for name, value in recorded.items() if name not in names.SOURCE}
    settings = _settings(stored, recorded, given, plugins)
    if stored.manifest and data is None:
        _check_source(stored, settings)
    if settings.evaluation.best_by and (round is not None or not stored.origins):
        raise InputError("--best-by chooses among a run's rounds. Give a run's folder, and no --round.")
    remote = recorded.get("engine") == "flower" or recorded.get("contributions")
    if test_only or (remote and given.keys().isdisjoint(names.SOURCE)):
        dataset = load_test_data(settings.data, listener, stored.manifest.get("classes", ()), data)
    else:
        dataset = load_dataset(settings.data, listener, data, private=bool(stored.manifest.get("privacy")))
    if stored.manifest and stored.images.images.shape[1] == 3:  # one site of a colour run may be grey
        dataset = dataset.in_colour()
    comparison = _comparison(settings, dataset, stored, listener)
    evaluator = comparison.evaluator

    def candidate_of(one: StoredSet) -> Candidate:
        images = one.for_dataset(dataset, evaluator.compute.device, listener)
        number = one.manifest.get("provenance", {}).get("round")
        if hard_labels:
            return Candidate(replace(images, soft_labels=None), number)
        if images.soft_labels is None or not one.teacher or tuple(one.manifest["classes"]) != dataset.classes:
            return Candidate(images, number)
        spec = names.evaluation_settings(recorded, {}, plugins).network.spec(evaluator.shape[1])
        (teacher := evaluator.network(spec, evaluator.seed)).load_state_dict(one.teacher)
        return Candidate(images, number, teacher)

    tell_estimate(lambda: _estimate(evaluator, stored), listener)
    if settings.evaluation.best_by and not dry_run:
        store, relabelled = SetStore(stored.path), stored.teacher and not hard_labels
        rounds = store.rounds() if relabelled else store.making_rounds()
        chosen = _best(
            comparison, dataset, rounds, lambda n: candidate_of(read_synthetic(stored.path, n, client))
        )
        stored = read_synthetic(stored.path, chosen.round, client)
    else:
        chosen = candidate_of(stored)
        if stored.manifest and given.keys().isdisjoint(names.RECIPE):
            with fitting_together(path, KeyError, TypeError, ValueError):
                comparison = replace(comparison, recorded=_recipes(stored.manifest["evaluation"]))
    _warn(stored, dataset, settings, listener)
    doubtful = zca is None and stored.may_be_whitened and not stored.whitened
    record = _record(stored, chosen, dataset, evaluator.settings)
    record["synthetic_set"]["whitened"] = None if doubtful else stored.whitened
    evaluation = {} if dry_run else _results(comparison, chosen, stored, dataset, out)
    sites = with_sets(
        {site.name: {"held_out": site.held_out is not None} for site in dataset.sites}, evaluation
    )
    return record | {"evaluation": evaluation, "sites": sites, "worst_site": worst_sites(sites)}


def _estimate(evaluator: Evaluator, stored: StoredSet) -> Estimate:
    timer = Timer(evaluator.compute, evaluator.training or evaluator.test, evaluator.compute.jobs)
    rounds = SetStore(stored.path).making_rounds()[1:] if evaluator.settings.evaluation.best_by else []
    seconds = evaluation_seconds(evaluator, timer, len(stored.images), len(rounds))
    return Estimate({"evaluation": seconds}, hardware.peak_bytes(evaluator.compute.device))


def _results(
    comparison: Comparison, chosen: Candidate, stored: StoredSet, dataset: Dataset, out: Path | None
) -> Evaluation:
    if out is None:
        return comparison.results(chosen)
    settings, private = comparison.evaluator.settings, stored.manifest.get("privacy")
    place = RunFolder(run_of(stored.path) or out.parent).make_outside() if private else out.parent
    identity = settings.flat(set(names.FLAGS) - ROUNDING), fingerprints(dataset, settings), stored.whitened
    with keeping_trials(comparison, place / f"{out.name}.trials", identity) as keeping:
        return keeping.results(chosen)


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


def _check_source(stored: StoredSet, settings: DistillSettings) -> None:
    """An export holds no paths, and a run on torch Datasets never had any."""
    made_from, data = stored.manifest["provenance"]["data"], settings.data
    if made_from != SAMPLE_NAME and not (data.dataset or data.data_path or data.client_dirs):
        raise InputError(
            f"{stored.path} was made from {made_from}, and does not say where that is. "
            "Name the data with --data-path, --client-dirs or --dataset, or give it again from Python."
        )


def _comparison(
    settings: DistillSettings, dataset: Dataset, stored: StoredSet, listener: Listener
) -> Comparison:
    device = hardware.choose_device(settings.compute.device)
    _, channels, side, _ = dataset.test.images.shape
    normalisation = Normalisation(dataset.mean, dataset.std, device)
    if stored.whitened:
        normalisation = Whitening(dataset.train.images, device)
    image_format = ImageFormat((channels, side, side), normalisation, settings.prior.clamp)
    check_models(settings, image_format, len(dataset.classes))
    check_figure(settings.evaluation.best_by, dataset.classes)
    compute = Compute(device, settings.compute.precision, hardware.choose_jobs(settings, device, 0.0))
    settings = settings.but(device=str(device), jobs=compute.jobs)
    renderer = None
    if settings.evaluation.initial_control:
        space = SPACES.load(settings.prior.space).build(settings, dataset, image_format, compute, listener)
        chunk = 1 if settings.prior.sg_batch == "auto" else settings.prior.sg_batch
        renderer = Renderer(space, device, chunk, stored.images.tiles)
    evaluator = Evaluator.of(settings, compute, dataset, normalisation)
    return Comparison(evaluator, listener, renderer, tunes=not stored.manifest.get("privacy"))


def _best(
    comparison: Comparison, dataset: Dataset, rounds: list[int], candidate_of: Callable[[int], Candidate]
) -> Candidate:
    """The round whose set does best on validation data, under the pool's first architecture."""
    figure, spec = str(comparison.evaluator.settings.evaluation.best_by), comparison.evaluator.pool[0]
    if comparison.evaluator.validation is None:
        raise InputError(
            "--best-by needs validation data, and the run had none. Give a --round, or a "
            "--data-path that has a validation split which no client trained on."
        )

    def scored(number: int) -> tuple[float, int, Candidate]:
        candidate = candidate_of(number)
        scores = comparison.scores(candidate, [spec])
        if (value := validation_mean(scores[spec.label], figure, dataset.classes)) is None:
            raise InputError(f"The validation data lacks the classes for {figure}. Choose another --best-by.")
        comparison.listener(Notice(f"Round {number}: {figure} {value:.1%} on validation data"))
        return value, number, replace(candidate, scores=scores)

    return max(map(scored, rounds))[2]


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


def _record(
    stored: StoredSet, chosen: Candidate, dataset: Dataset, settings: DistillSettings
) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "kind": KIND,
        "versions": versions(),
        "threads": torch.get_num_threads(),
        "settings": shareable(settings.flat(include=set(names.FLAGS), exclude_none=True)),
        "data": {
            "name": dataset.name,
            "classes": list(dataset.classes),
            "test_images": len(dataset.test),
            "set_aside": is_scored_on_own_data(dataset),
        },
        "privacy": stored.manifest.get("privacy"),
        "synthetic_images": len(chosen.images.labels),
        "synthetic_set": {
            "round": chosen.round,
            "client": stored.manifest.get("provenance", {}).get("client"),
            "tiles": chosen.images.tiles,
            "soft_labels": chosen.images.soft_labels is not None,
        },
    }
