"""A set beside its controls, under every architecture of the pool."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from fedglad.core.meter import Meter
from fedglad.core.records import Record
from fedglad.distillation.source import Source
from fedglad.distillation.split_backward import Renderer
from fedglad.evaluation import controls, tuning
from fedglad.evaluation.evaluator import Evaluator, Trial
from fedglad.evaluation.metrics import Marks, summarise
from fedglad.evaluation.tables import (
    CORESETS,
    FULL,
    HARD,
    INITIAL,
    RANDOM_REAL,
    REAL_SETS,
    SYNTHETIC,
    gaps,
    percent,
)
from fedglad.events import Listener, Measurement, Notice
from fedglad.models.names import ModelSpec
from fedglad.models.network import Network
from fedglad.training.examples import ImageSet, RealExamples
from fedglad.training.inference import with_soft_labels
from fedglad.training.trainer import Recipe

Spread = Callable[[list[Record], list[float], Meter], list[Record]]
"""Has `Evaluator.run_trial` answer each job, wherever it likes, given their costs. Answers come in order."""

Scores = dict[str, list[Marks]]
"""The repeats of each architecture, by its label."""


@dataclass(frozen=True)
class Candidate:
    images: ImageSet
    round: int | None = None
    teacher: Network | None = None
    """The global model that gave it soft labels, which gives them to the controls too."""
    scores: Scores = field(default_factory=dict)
    """What is known of it already."""


@dataclass(frozen=True)
class Comparison:
    evaluator: Evaluator
    training_data: RealExamples | None
    listener: Listener
    renderer: Renderer | None = None
    """For the initial-images control."""
    private: bool = False
    """Whether to keep what real data scores out of the events."""
    spread: Spread | None = None
    recorded: Mapping[tuple[str, bool], Recipe] = field(default_factory=dict)
    """Recipes to replay, by architecture and whether they are for the full data."""
    tunes: bool = True
    """Whether real data may choose the augmentation. It may not for a private set's public recipe."""

    def scores(self, candidate: Candidate, specs: list[ModelSpec]) -> Scores:
        """The set alone."""
        sets = {SYNTHETIC: [candidate.images] * self.evaluator.context.settings.num_eval}
        found = self._run(candidate, specs, sets, f"Evaluating round {candidate.round}")
        return {label: row[SYNTHETIC] for label, row in found.items()}

    def results(self, candidate: Candidate) -> dict[str, Any]:
        """The set and its controls, as summary.json holds them under "evaluation"."""
        if not (specs := self.evaluator.pool):
            return {}
        found, results = self._run(candidate, specs, self._sets(candidate), "Evaluating"), {}
        for spec in specs:
            row: dict[str, Any] = {name: summarise(repeats) for name, repeats in found[spec.label].items()}
            row["figure"] = self.evaluator.figure
            row |= gaps(row, controls_are_taught=candidate.teacher is not None)
            if FULL in row:
                row[FULL]["recipe"] = asdict(self._recipe(spec, candidate, full=True))
            results[spec.label] = row | {"norm": spec.norm, "recipe": asdict(self._recipe(spec, candidate))}
        return results

    def _sets(self, candidate: Candidate) -> dict[str, list[Any]]:
        """Each contender's images for each repeat. None is the full data."""
        context, images = self.evaluator.context, candidate.images
        settings, seed, repeats = context.settings, context.seed, context.settings.num_eval
        label = self._labeller(candidate)
        sets: dict[str, list[Any]] = {SYNTHETIC: [images] * repeats}
        if self.training_data is None:
            self.listener(Notice("There is no training data here, so the real-data controls are left out."))
        else:
            real = Source(self.training_data, context.classes, context.compute)
            draws = (controls.random_real(images, real, seed.at("real", repeat)) for repeat in range(repeats))
            sets[RANDOM_REAL] = [label(drawn) for drawn in draws]
            if settings.coresets != "none":
                network = tuning.selector(self.evaluator, self.training_data)
                for kind in CORESETS:
                    chosen = controls.coreset(kind, images, self.training_data, real, network, seed.at(kind))
                    sets[kind] = [label(chosen)] * repeats
        if settings.initial_control and self.renderer is not None:
            sets[INITIAL] = [label(controls.unfitted(images, self.renderer, seed.at("initial")))] * repeats
        if settings.full_control and self.training_data is not None:
            sets[FULL] = [None] * repeats
        untaught = images.soft_labels is not None and candidate.teacher is None and RANDOM_REAL in sets
        if untaught:
            self.listener(
                Notice(
                    "The controls cannot be given such soft labels, so they are compared with hard labels."
                )
            )
        if untaught or (images.soft_labels is not None and FULL in sets):
            sets[HARD] = [replace(images, soft_labels=None)] * repeats
        return sets

    def _labeller(self, candidate: Candidate) -> Callable[[ImageSet], ImageSet]:
        """Gives a control the kind of labels that the set has."""
        context, teacher = self.evaluator.context, candidate.teacher
        if teacher is None:
            return lambda images: images
        return lambda images: with_soft_labels(images, teacher, context.settings.batch_test, context.compute)

    def _recipe(self, spec: ModelSpec, candidate: Candidate, full: bool = False) -> Recipe:
        if (spec.label, full) in self.recorded:
            return self.recorded[spec.label, full]
        recipe = self.evaluator.recipe(spec, len(candidate.images))
        if full and self.training_data is not None:
            recipe = self.evaluator.full_recipe(spec, len(self.training_data), len(candidate.images))
        return replace(recipe, **asdict(self._augmentation)) if self._augmentation else recipe

    @cached_property
    def _augmentation(self) -> tuning.Choice | None:
        """None leaves the recipe's own."""
        context, settings = self.evaluator.context, self.evaluator.context.settings
        if settings.augmentation == settings.dsa_strategy or settings.eval_recipe == "reference":
            return None
        if self.training_data is None or not self.tunes:
            return tuning.Choice(tuning.GEOMETRIC, context.flip)
        scores = tuning.score_augmentations(self.evaluator, self.training_data)
        best = max(scores, key=scores.__getitem__)
        tried = ", ".join(f"{choice} {percent(score)}%" for choice, score in scores.items())
        self.listener(
            Notice(f"Evaluating with augmentation {best}. Random real images validate at: {tried}.")
        )
        return best

    def _run(
        self, candidate: Candidate, specs: list[ModelSpec], sets: Mapping[str, list[Any]], task: str
    ) -> dict[str, dict[str, list[Marks]]]:
        """The repeats of each architecture on each set. What the candidate knows is not run again."""
        found: dict[str, dict[str, list[Marks]]] = {}
        trials = []
        for spec in specs:
            thorough = spec == specs[0] or self.evaluator.context.settings.coresets == "all"
            found[spec.label] = {name: [] for name in sets if thorough or name not in CORESETS}
            found[spec.label][SYNTHETIC] += candidate.scores.get(spec.label, [])
            trials += [
                (name, Trial(spec, self._recipe(spec, candidate, name == FULL), repeat, images))
                for name, known in found[spec.label].items()
                for repeat, images in enumerate(sets[name])
                if not known
            ]
        for (name, trial), answer in zip(trials, self._answers(trials, task), strict=True):
            found[trial.model.label][name].append(answer.values)
        for (label, name), trial in {(trial.model.label, name): trial for name, trial in trials}.items():
            if not (self.private and name in REAL_SETS):
                values: dict[str, Any] = {"round": candidate.round, "model": label, "set": name}
                if not trial.recipe.sparsity.dense:
                    values["keep"] = trial.recipe.mean_kept(self._size(trial))
                self.listener(Measurement("evaluation", values | summarise(found[label][name])))
        return found

    def _answers(self, trials: list[tuple[str, Trial]], task: str) -> list[Record]:
        if not trials:
            return []
        jobs = [trial.record(real=name in REAL_SETS) for name, trial in trials]
        costs: list[float] = [trial.recipe.steps(self._size(trial)) for _, trial in trials]
        meter = Meter.start(task, self.listener)
        answers = (self.spread or self._run_here)(jobs, costs, meter)
        meter.close()
        return answers

    def _size(self, trial: Trial) -> int:
        return len(trial.images or self.training_data or ())

    def _run_here(self, jobs: list[Record], costs: list[float], meter: Meter) -> list[Record]:
        tasks = [
            partial(self.evaluator.run_trial, job, self.training_data, part)
            for job, part in zip(jobs, meter.split(costs), strict=True)
        ]
        return self.evaluator.context.compute.run(tasks, costs)
