"""A run's sets: each round's is stored and may be evaluated; at the end, the best meets its controls.

Nothing is kept in memory between rounds, so a resumed run chooses as an uninterrupted one does.
"""

from dataclasses import dataclass, replace
from typing import Any

from fedglad.core.files import write_json
from fedglad.data.source import some
from fedglad.evaluation.comparison import Answer, Candidate, Comparison
from fedglad.evaluation.controls import random_real
from fedglad.evaluation.metrics import validation_mean
from fedglad.evaluation.tables import Evaluation, without_real_data
from fedglad.events import Listener, Notice
from fedglad.federation.loop import Outcome
from fedglad.federation.methods.distilling import DistillingMethod
from fedglad.federation.state import Origin
from fedglad.runs.distill.plan import Plan
from fedglad.runs.folder import BEST, FORMAT, RunFolder, round_tag
from fedglad.runs.grids import save_class_grid
from fedglad.runs.report.galleries import MOST_CLASSES, REAL_IN_CLASS
from fedglad.runs.sets import RoundSet, SetStore
from fedglad.training.examples import ImageSet, Normalisation
from fedglad.training.inference import with_soft_labels


@dataclass(frozen=True)
class Selected:
    images: ImageSet | None
    """The best set, if the run made any."""
    summary: dict[str, Any]
    """The entries of summary.json that describe it."""
    evaluation: Evaluation
    """With the controls that a private run's summary lacks."""


class SetSelection:
    def __init__(
        self, plan: Plan, folder: RunFolder, listener: Listener, answer: Answer, processes: int
    ) -> None:
        self.plan, self.settings, self.folder, self.listener = plan, plan.settings, folder, listener
        self.specs, self.store = plan.evaluator.pool, SetStore(folder.path)
        self._options, private = plan.settings.evaluation, plan.settings.privacy.epsilon is not None
        self.comparison = Comparison(
            plan.evaluator, listener, plan.context.renderer, private, answer, processes, tunes=not private
        )
        self._latest = self.settings.federation.rounds
        if self._options.evaluation_interval and plan.evaluator.validation is None and plan.method.distils:
            listener(
                Notice("There is no validation data, so the best round is the last. --holdout makes some.")
            )

    def consider(self, outcome: Outcome) -> None:
        """Store this round's set, and evaluate it if that is due. Doing so again does no harm."""
        context, self._latest = self.plan.context, outcome.number
        if (kept := RoundSet.of(outcome.number, outcome.state)) is None:
            self.store.discard(outcome.number)
            return
        if self._options.soft_labels:
            teacher = context.network(outcome.state.weights)
            labelled = with_soft_labels(kept.images, teacher, self._options.batch_test, context.compute)
            kept = replace(kept, images=labelled, teacher=outcome.state.weights)
        if context.renderer:
            context.renderer.space.keep_decoder(self.store.generator)
        self.store.save(kept)
        self._draw(kept.images, round_tag(kept.round))
        if self._is_due(kept.round) and not self._was_evaluated(kept):
            specs = self.specs[:1] if self._options.wait_eval else self.specs
            scores = self.comparison.scores(Candidate(kept.images, kept.round), specs)
            self.store.save_description(replace(kept, scores=scores))

    def best_round(self) -> int | None:
        """So far: the best on validation data or, failing that, the latest that made a set."""
        rounds = [number for number in self.store.rounds() if number <= self._latest]
        return max(rounds, key=lambda number: (self._merit(number), number), default=None)

    def best_origins(self) -> list[Origin]:
        return [] if (number := self.best_round()) is None else self.store.origins(number)

    def conclude(self) -> Selected:
        self._latest = self.settings.federation.rounds
        if (number := self.best_round()) is None:
            if isinstance(self.plan.method, DistillingMethod) and self.settings.distilling_rounds:
                self.listener(Notice(f"No set was made. {self.plan.method.class_needs}."))
            return Selected(None, {"synthetic_images": 0, "synthetic_set": None, "evaluation": {}}, {})
        best = self.store.load(number)
        images = ImageSet.of(best.images.tensors(), best.images.tiles, self.plan.context.compute.device)
        assert isinstance(self.plan.method, DistillingMethod)
        self._name_missing_classes(images, self.plan.method)
        if self.plan.method.validates_fit and not best.fit:
            self.listener(
                Notice(
                    "This set is only the start of a fit. If --rounds was lowered, resume with one more. "
                    "If no client has over 10 images of a class, the fit needs validation data: add some."
                )
            )
        teacher = self.plan.context.network(best.teacher) if best.teacher else None
        evaluation = whole = self.comparison.results(Candidate(images, number, teacher, best.scores))
        if self.comparison.private and evaluation != (covered := without_real_data(evaluation)):
            path = self.folder.outside / "controls.json"
            write_json(path, {"format": FORMAT, "evaluation": evaluation})
            self.listener(
                Notice(f"The controls of real images are outside the guarantee. They are in {path}.")
            )
            evaluation = covered
        self.store.save_tensors(images, BEST)
        self._draw(images, BEST)
        self._keep_real_images(images)
        described = {
            "best_round": number,
            "chosen_by": self._figure if self._merit(number) >= 0 else None,
            "rounds": sorted({origin.round for origin in best.sizes}),
            "condensed_from": sum(best.sources.values()) or None,
            "fit": best.fit,
            "tiles": images.tiles,
            "soft_labels": images.soft_labels is not None,
            "clamped": self.settings.prior.clamp,
        }
        summary = {
            "synthetic_images": len(images.labels),
            "stored_bytes": self.plan.method.stored_bytes(len(images.labels)),
            "synthetic_set": described,
            "evaluation": evaluation,
        }
        return Selected(images, summary, whole)

    @property
    def _figure(self) -> str:
        return self._options.best_by or self.plan.evaluator.figure.replace("_", "-")

    def _is_due(self, number: int) -> bool:
        interval, last = self._options.evaluation_interval, self.settings.federation.rounds
        return bool(self.specs) and 0 < interval < last and (number % interval == 0 or number == last)

    def _was_evaluated(self, kept: RoundSet) -> bool:
        """Between rounds that distil, a set stays the same, unless the global model labels it anew."""
        return not kept.teacher and any(map(self._is_due, range(max(kept.sizes).round, kept.round)))

    def _merit(self, number: int) -> float:
        repeats = self.store.scores(number).get(self.specs[0].label, []) if self._is_due(number) else []
        mean = validation_mean(repeats, self._figure, self.plan.dataset.classes)
        return -1.0 if mean is None else mean

    def _name_missing_classes(self, images: ImageSet, method: DistillingMethod) -> None:
        made = set(images.labels.tolist())
        if missing := [repr(name) for k, name in enumerate(self.plan.dataset.classes) if k not in made]:
            self.listener(Notice(f"The set has no images of {some(missing)}. {method.class_needs}."))

    def _keep_real_images(self, like: ImageSet) -> None:
        """For the report to show beside the set. A private run's folder holds none, and silos keep theirs."""
        if (evaluator := self.plan.evaluator).training is not None and not self.comparison.private:
            source = evaluator.source(evaluator.training)
            labels = like.labels.unique()[:MOST_CLASSES].repeat_interleave(REAL_IN_CLASS)
            self.store.save_real(random_real(ImageSet(like.images[:0], labels), source, evaluator.seed))

    def _draw(self, images: ImageSet, tag: str) -> None:
        dataset, path = self.plan.dataset, self.store.picture(tag)
        try:
            pixels = Normalisation(dataset.mean, dataset.std).undo(images.images.cpu())
            save_class_grid(pixels, images.labels, path)
        except (OSError, ValueError, MemoryError) as error:  # a picture is not worth a run
            self.listener(Notice(f"Could not draw {path}: {error}. The tensors are saved."))
