"""The evaluations of a run: along the way, to choose the best round, and at the end, beside the controls."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from fedglad.distillation.source import Source
from fedglad.evaluation import controls
from fedglad.evaluation.judge import Contender, Scores, summarise, validation_mean
from fedglad.events import Listener, Measurement
from fedglad.experiment.plan import Plan
from fedglad.federation.loop import Outcome
from fedglad.federation.state import Origin
from fedglad.meter import Meter
from fedglad.models.names import ModelSpec
from fedglad.training.examples import ImageSet
from fedglad.training.inference import with_soft_labels

SYNTHETIC = "synthetic"


@dataclass(frozen=True)
class Candidate:
    """One round's set, labelled as it would be exported."""

    round: int
    origins: list[Origin]
    images: ImageSet
    label: Callable[[ImageSet], ImageSet]
    """Gives a control the same kind of labels."""
    scores: Scores


class Assessment:
    def __init__(self, plan: Plan, listener: Listener) -> None:
        self.plan, self.listener = plan, listener
        self.specs = plan.settings.pool_specs(plan.context.model)
        self.best: Candidate | None = None

    def consider(self, outcome: Outcome) -> None:
        """Keep this round's set if it is the best so far on validation data or, failing that, the latest."""
        settings, images = self.plan.settings, outcome.state.images
        if images is None:
            return
        label = self._labeller(outcome)
        candidate = Candidate(outcome.number, outcome.state.origins, label(images), label, {})
        choosing = bool(self.specs) and 0 < settings.eval_it < settings.rounds
        if choosing and (outcome.number % settings.eval_it == 0 or outcome.number == settings.rounds):
            specs = self.specs[:1] if settings.wait_eval else self.specs
            self._evaluate(candidate, specs, {}, f"Evaluating round {outcome.number}")
        if self.best is None or self._merit(candidate) >= self._merit(self.best):
            self.best = candidate

    def conclude(self) -> dict[str, Any]:
        """The best set's results under each architecture, beside its controls'."""
        if self.best is None:
            return {}
        self._evaluate(self.best, self.specs, self._controls(self.best), "Evaluating")
        results: dict[str, Any] = {}
        for spec in self.specs:
            row = {
                name: summarise(runs)
                for (label, name), runs in self.best.scores.items()
                if label == spec.label
            }
            row["ior"] = row[SYNTHETIC]["mean"] - row["random_real"]["mean"]
            row["recipe"] = asdict(self.plan.judge.recipe(spec, len(self.best.images)))
            if "full" in row:
                row["full"]["recipe"] = asdict(self.plan.judge.recipe(spec, len(self.plan.training_data)))
            results[spec.label] = row
        return results

    def _merit(self, candidate: Candidate) -> float:
        runs = candidate.scores.get((self.specs[0].label, SYNTHETIC), []) if self.specs else []
        mean = validation_mean(runs)
        return -1.0 if mean is None else mean

    def _evaluate(
        self, candidate: Candidate, specs: list[ModelSpec], others: dict[str, Contender], task: str
    ) -> None:
        contenders: dict[str, Contender] = {SYNTHETIC: lambda repeat: candidate.images, **others}
        trials = {
            (spec, name): contender
            for spec in specs
            for name, contender in contenders.items()
            if (spec.label, name) not in candidate.scores
        }
        if not trials:
            return
        meter = Meter.start(task, self.listener)
        scores = self.plan.judge.compare(trials, meter)
        meter.close()
        candidate.scores.update(scores)
        for (label, name), runs in scores.items():
            values = {"round": candidate.round, "model": label, "set": name, **summarise(runs)}
            self.listener(Measurement("evaluation", values))

    def _controls(self, best: Candidate) -> dict[str, Contender]:
        plan, context = self.plan, self.plan.context
        real, renderer, seed = (
            Source(plan.training_data, context.classes, context.compute),
            context.renderer,
            context.seed,
        )
        assert renderer is not None
        chosen: dict[str, Contender] = {
            "random_real": lambda repeat: best.label(
                controls.random_real(best.images, real, seed.at("real", repeat))
            )
        }
        if plan.settings.initial_control:
            unfitted = best.label(controls.unfitted(best.images, renderer, seed.at("initial")))
            chosen["initial"] = lambda repeat: unfitted
        if plan.settings.full_control:
            chosen["full"] = lambda repeat: plan.training_data
        return chosen

    def _labeller(self, outcome: Outcome) -> Callable[[ImageSet], ImageSet]:
        context = self.plan.context
        if not context.settings.soft_labels:
            return lambda images: images
        teacher = context.network(outcome.state.weights)
        return lambda images: with_soft_labels(images, teacher, context.settings.batch_test, context.compute)
