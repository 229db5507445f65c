"""Train a fresh network on a set, and score it on real data."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Self

from pydantic import TypeAdapter

from fedglad.config.distill import DistillSettings
from fedglad.core.compute import Compute
from fedglad.core.errors import RunError
from fedglad.core.meter import UNWATCHED, Meter
from fedglad.core.records import Record
from fedglad.core.seeds import Seed
from fedglad.data.dataset import Dataset
from fedglad.distillation.source import Source
from fedglad.evaluation.metrics import Metrics, measure
from fedglad.evaluation.recipes import FULL_EPOCHS, evaluation_recipe
from fedglad.evaluation.tables import BALANCED
from fedglad.models.build import build_model
from fedglad.models.names import ModelSpec
from fedglad.models.network import Network, Shape
from fedglad.training.examples import Examples, ImageSet, Normalisation, RealExamples
from fedglad.training.inference import predict
from fedglad.training.trainer import Recipe, train

IMBALANCE = 1.25
"""Test data is imbalanced if a class has this many times the images of another."""

RECIPE = TypeAdapter(Recipe)


def trial(spec: ModelSpec, recipe: Recipe, repeat: int, images: ImageSet | None, real: bool) -> Record:
    """One network's training, as a job that can travel. No `images` stands for all the training data.

    `real` marks a job whose answer depends on the clients' data.
    """
    values = {"model": spec.label, "recipe": asdict(recipe), "repeat": repeat, "real": real}
    if images is None:
        return Record(values=values)
    return Record({"set": images.tensors()}, values | {"tiles": images.tiles})


@dataclass(frozen=True)
class Evaluator:
    settings: DistillSettings
    compute: Compute
    classes: int
    flip: bool
    training: RealExamples | None
    """For the controls."""
    validation: RealExamples | None
    test: RealExamples

    @classmethod
    def of(
        cls, settings: DistillSettings, compute: Compute, data: Dataset, normalisation: Normalisation
    ) -> Self:
        training, validation = (
            RealExamples.of(split, normalisation) if split else None
            for split in (data.train, data.validation)
        )
        test = RealExamples.of(data.test, normalisation)
        return cls(settings, compute, len(data.classes), data.flip, training, validation, test)

    @property
    def shape(self) -> Shape:
        _, channels, height, width = self.test.split_images.shape
        return channels, height, width

    @property
    def seed(self) -> Seed:
        return Seed(self.settings.seed)

    @property
    def pool(self) -> list[ModelSpec]:
        return self.settings.pool_specs(self.settings.network.spec(self.shape[1]))

    @property
    def figure(self) -> str:
        """The metric that tables and verdicts use. Plain accuracy would hide a rare class's failure."""
        counts = self.test.class_ids.unique(return_counts=True)[1]
        return BALANCED if counts.max() >= IMBALANCE * counts.min() else "accuracy"

    def source(self, examples: Examples) -> Source:
        return Source(examples, self.classes, self.compute)

    def recipe(self, spec: ModelSpec, examples: int) -> Recipe:
        """For a set of this many examples, and for its controls of the same size."""
        return evaluation_recipe(self.settings, spec, examples, self.flip)

    def full_recipe(self, spec: ModelSpec, examples: int, set_examples: int) -> Recipe:
        """For all the training data. It never takes fewer steps than the set does."""
        settings, recipe = self.settings, self.recipe(spec, max(set_examples, 1))
        as_long = math.ceil(recipe.steps(set_examples) / replace(recipe, epochs=1).steps(examples))
        return replace(recipe, epochs=max(as_long, FULL_EPOCHS[settings.eval_recipe]))

    def network(self, spec: ModelSpec, seed: Seed) -> Network:
        network = build_model(spec, self.shape, self.classes, seed.generator(), self.test.normalisation)
        return network.to(self.compute.device)

    def train(
        self, spec: ModelSpec, examples: Examples, recipe: Recipe, seed: Seed, meter: Meter = UNWATCHED
    ) -> Network:
        network, flag = self.network(spec, seed), f"--lr-eval from {recipe.lr:g}"
        try:
            train(network, examples, recipe, seed, self.compute, rate_flag=flag, meter=meter)
        except RunError as error:
            raise RunError(f"Could not evaluate {spec.label}. {error}") from error
        return network

    def measure(self, network: Network, examples: Examples) -> Metrics:
        return measure(*predict(network, examples, self.settings.batch_test, self.compute))

    def score(self, network: Network) -> dict[str, float | None]:
        """The accuracies that are reported of a model that was trained elsewhere."""
        validation = self.measure(network, self.validation)["accuracy"] if self.validation else None
        test = self.measure(network, self.test)
        return {"validation": validation, "test": test["accuracy"], "balanced_test": test[BALANCED]}

    def run_trial(self, job: Record, meter: Meter = UNWATCHED) -> Record:
        """The `Scores` of a `trial`. The sets of a repeat share its seed, so comparisons are paired."""
        values, device = job.values, self.compute.device
        examples = ImageSet.of(job.parts["set"], values["tiles"], device) if job.parts else self.training
        assert examples is not None
        spec = next(spec for spec in self.pool if spec.label == values["model"])
        seed = self.seed.at("evaluation", spec.label, values["repeat"])
        network = self.train(spec, examples, RECIPE.validate_python(values["recipe"]), seed, meter)
        splits = {"validation": self.validation, "test": self.test}
        return Record(values={name: split and self.measure(network, split) for name, split in splits.items()})
