"""A set beside its controls, under every architecture of the pool."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from pydantic_core import to_jsonable_python

from fedglad.core.meter import Meter
from fedglad.core.records import Record
from fedglad.distillation.split_backward import Renderer
from fedglad.evaluation import controls, tables, tuning
from fedglad.evaluation.evaluator import Evaluator, trial
from fedglad.evaluation.metrics import Scores, summarise
from fedglad.evaluation.probe import LinearProbe, is_frozen
from fedglad.evaluation.tables import (
    CENTROIDS,
    CORESETS,
    FULL,
    HARD,
    INITIAL,
    RANDOM_REAL,
    REAL_SETS,
    SYNTHETIC,
)
from fedglad.events import Listener, Measurement, Notice
from fedglad.models.names import ModelSpec
from fedglad.models.network import Network
from fedglad.training.examples import ImageSet
from fedglad.training.inference import with_soft_labels
from fedglad.training.trainer import Recipe

Answer = Callable[[Record, Callable[[], Record]], Record]
"""Gives a trial's result, from wherever it is to be had. It is offered a way to run the trial here."""

Sets = dict[str, Sequence[ImageSet | None]]
"""The images of each repeat, by the name of their set. None is the full data."""


@dataclass(frozen=True)
class Candidate:
    images: ImageSet
    round: int | None = None
    teacher: Network | None = None
    """The model that gave it soft labels, which gives them to the controls too."""
    scores: dict[str, list[Scores]] = field(default_factory=dict)
    """The repeats that have run already, by architecture."""


@dataclass(frozen=True)
class Comparison:
    evaluator: Evaluator
    listener: Listener
    renderer: Renderer | None = None
    """For the initial-images control."""
    private: bool = False
    """Whether to keep what real data scores out of the events."""
    answer: Answer = lambda job, here: here()
    processes: int = 1
    """How many, like this one, `answer` has at its disposal."""
    recorded: Mapping[tuple[str, bool], Recipe | LinearProbe] = field(default_factory=dict)
    """Recipes to replay, by architecture and whether they are for the full data."""
    tunes: bool = True
    """Whether real data may choose the augmentation. It may not for a private set's public recipe."""

    def scores(self, candidate: Candidate, specs: list[ModelSpec]) -> dict[str, list[Scores]]:
        """Of the set alone, by architecture."""
        sets: Sets = {SYNTHETIC: [candidate.images] * self.evaluator.settings.evaluation.num_eval}
        found = self._run(candidate, dict.fromkeys(specs, sets), f"Evaluating round {candidate.round}")
        return {spec.label: found[spec, SYNTHETIC] for spec in specs}

    def results(self, candidate: Candidate) -> tables.Evaluation:
        """The set and its controls, as summary.json holds them under "evaluation"."""
        sets, results = self._sets(candidate) if self.evaluator.pool else {}, {}
        found = self._run(candidate, sets, "Evaluating")
        for spec, names in sets.items():
            row: dict[str, Any] = {name: summarise(found[spec, name]) for name in names}
            row["figure"] = self.evaluator.figure
            row |= tables.gaps(row, controls_are_soft=candidate.teacher is not None)
            if FULL in row:
                row[FULL]["recipe"] = to_jsonable_python(self._recipe(spec, candidate, full=True))
            row["norm"], row["recipe"] = spec.norm, to_jsonable_python(self._recipe(spec, candidate))
            results[spec.label] = row
        return results

    def network(self, candidate: Candidate, spec: ModelSpec) -> Network:
        """As the first repeat trains it on the set."""
        seed = self.evaluator.seed.at("evaluation", spec.label, 0)
        return self.evaluator.train(spec, candidate.images, self._recipe(spec, candidate), seed)

    def _sets(self, candidate: Candidate) -> dict[ModelSpec, Sets]:
        """What each architecture trains on."""
        evaluator, images = self.evaluator, candidate.images
        settings, seed, training = evaluator.settings, evaluator.seed, evaluator.training
        repeats, label = settings.evaluation.num_eval, partial(self._labelled, teacher=candidate.teacher)
        sets: Sets = {SYNTHETIC: [images] * repeats}
        if training is None:
            self.listener(Notice("There is no training data here, so the real-data controls are left out."))
        else:
            real = evaluator.source(training)
            draws = (controls.random_real(images, real, seed.at("real", repeat)) for repeat in range(repeats))
            sets[RANDOM_REAL] = [label(drawn) for drawn in draws]
        if settings.evaluation.initial_control and self.renderer is not None:
            sets[INITIAL] = [label(controls.unfitted(images, self.renderer, seed.at("initial")))] * repeats
        if settings.evaluation.full_control and training is not None:
            sets[FULL] = [None] * repeats
        if images.soft_labels is not None:
            if unmatched := candidate.teacher is None and RANDOM_REAL in sets:
                said = "The controls cannot be given such soft labels, so they are compared with hard labels."
                self.listener(Notice(said))
            if unmatched or FULL in sets:
                sets[HARD] = [replace(images, soft_labels=None)] * repeats
        by_spec, coresets = dict.fromkeys(evaluator.pool, sets), dict[str | None, Sets]()
        for spec in evaluator.pool[: {"none": 0, "first": 1, "all": None}[settings.evaluation.coresets]]:
            # Networks that learn from nothing share one choice, and each backbone makes its own.
            if (chooser := spec.name if spec.pretrained else None) not in coresets:
                coresets[chooser] = self._coresets(candidate, spec)
            by_spec[spec] = sets | coresets[chooser]
        return by_spec

    def _coresets(self, candidate: Candidate, spec: ModelSpec) -> Sets:
        evaluator, repeats, sets = self.evaluator, self.evaluator.settings.evaluation.num_eval, Sets()
        if (training := evaluator.training) is not None:
            embed, real = tuning.coreset_embedding(evaluator, training, spec), evaluator.source(training)
            for kind in CORESETS:
                space = None if kind == CENTROIDS and not spec.pretrained else embed
                seed = evaluator.seed.at(kind)
                chosen = controls.coreset(kind, candidate.images, training, real, space, seed)
                sets[kind] = [self._labelled(chosen, candidate.teacher)] * repeats
        return sets

    def _labelled(self, control: ImageSet, teacher: Network | None) -> ImageSet:
        """With the kind of labels that the set has."""
        batch_size, compute = self.evaluator.settings.evaluation.batch_test, self.evaluator.compute
        return control if teacher is None else with_soft_labels(control, teacher, batch_size, compute)

    def _recipe(self, spec: ModelSpec, candidate: Candidate, full: bool = False) -> Recipe | LinearProbe:
        recorded = self.recorded.get((spec.label, full))
        if recorded and isinstance(recorded, LinearProbe) == is_frozen(spec):
            return recorded
        if is_frozen(spec):
            return LinearProbe.for_real_data(len(self.evaluator.training or ())) if full else LinearProbe()
        recipe = self.evaluator.recipe(spec, len(candidate.images))
        if full and self.evaluator.training is not None:
            recipe = self.evaluator.full_recipe(spec, len(self.evaluator.training), len(candidate.images))
        return replace(recipe, **self._augmentation._asdict())

    @cached_property
    def _augmentation(self) -> tuning.Choice:
        evaluator = self.evaluator
        if evaluator.training is None or not self.tunes or not tuning.is_open(evaluator):
            return tuning.untuned(evaluator)
        scores = tuning.score_augmentations(evaluator, evaluator.training)
        best = max(scores, key=scores.__getitem__)
        tried = ", ".join(f"{tables.families(*choice)} {score:.1%}" for choice, score in scores.items())
        chosen = f"Evaluating with augmentation {tables.families(*best)}."
        self.listener(Notice(f"{chosen} Random real images validate at: {tried}."))
        return best

    def _run(
        self, candidate: Candidate, sets: Mapping[ModelSpec, Sets], task: str
    ) -> dict[tuple[ModelSpec, str], list[Scores]]:
        """The repeats of each architecture on each of its sets, but for those that the candidate has."""
        found = {
            (spec, SYNTHETIC): candidate.scores[spec.label] for spec in sets if spec.label in candidate.scores
        }
        wanted = [(spec, name) for spec in sets for name in sets[spec] if (spec, name) not in found]
        jobs, costs, events = [], [], []
        for spec, name in wanted:
            recipe = self._recipe(spec, candidate, name == FULL)
            for repeat, images in enumerate(sets[spec][name]):
                size = len(images or self.evaluator.training or ())
                jobs.append(trial(spec, recipe, repeat, images, real=name in REAL_SETS))
                costs.append(float(recipe.steps(size)))
            kept = (
                {}
                if isinstance(recipe, LinearProbe) or recipe.sparsity.dense
                else {"keep": recipe.mean_kept(size)}
            )
            events.append({"round": candidate.round, "model": spec.label, "set": name} | kept)
        answers = iter(self.run_trials(jobs, costs, task))
        for (spec, name), event in zip(wanted, events, strict=True):
            found[spec, name] = [next(answers) for _ in sets[spec][name]]
            if not (self.private and name in REAL_SETS):
                (values := event | summarise(found[spec, name])).pop("sites", None)
                self.listener(Measurement("evaluation", values))
        return found

    def run_trials(self, jobs: list[Record], costs: list[float], task: str) -> list[Scores]:
        if not jobs:
            return []
        evaluator = self.evaluator
        stacker = evaluator.stacker(jobs if evaluator.compute.stacks and self.processes == 1 else [])

        def here(place: int, part: Meter) -> Record:
            network = stacker.take(place, part)
            return evaluator.trial_scores(network) if network else evaluator.run_trial(jobs[place], part)

        def run(place: int, part: Meter) -> Scores:
            scores = self.answer(jobs[place], partial(here, place, part)).values
            part.fill()
            return scores

        meter = Meter.start(task, self.listener)
        tasks = [partial(run, *pair) for pair in enumerate(meter.split(costs))]
        answers = evaluator.compute.run(tasks, costs, self.processes)
        meter.close()
        return answers
