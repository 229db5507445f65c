"""Train a fresh network on a set, and score it on real data."""

import math
from dataclasses import asdict, dataclass, replace

from pydantic import TypeAdapter

from fedglad.core.errors import RunError
from fedglad.core.meter import Meter
from fedglad.core.records import Record
from fedglad.evaluation.metrics import measure
from fedglad.evaluation.recipes import evaluation_recipe
from fedglad.evaluation.tables import BALANCED
from fedglad.federation.context import Context
from fedglad.models.names import ModelSpec
from fedglad.models.network import Network
from fedglad.training.examples import Examples, ImageSet
from fedglad.training.inference import accuracy, predict
from fedglad.training.trainer import Recipe, train

FULL_EPOCHS = {"quick": 30, "reference": 100}
"""A set's hundreds of epochs would be absurd on all the data, which converges in these."""

IMBALANCE = 1.25
"""Test data is imbalanced if a class has this many times the images of another."""

RECIPE = TypeAdapter(Recipe)


@dataclass(frozen=True)
class Score:
    """Accuracies, and the mean recall of the test data's classes."""

    validation: float | None
    test: float
    balanced_test: float


@dataclass(frozen=True)
class Trial:
    """One network's training. The sets of a repeat share its seed, so comparisons are paired."""

    model: ModelSpec
    recipe: Recipe
    repeat: int
    images: ImageSet | None
    """None stands for all the training data, which every process has."""

    def record(self, real: bool) -> Record:
        """The trial as a job that can travel. `real` marks one whose answer depends on clients' data."""
        values = {
            "model": self.model.label,
            "recipe": asdict(self.recipe),
            "repeat": self.repeat,
            "real": real,
        }
        if self.images is None:
            return Record(values=values)
        return Record({"set": self.images.tensors()}, values | {"tiles": self.images.tiles})


@dataclass(frozen=True)
class Evaluator:
    context: Context
    validation: Examples | None
    test: Examples

    @property
    def pool(self) -> list[ModelSpec]:
        return self.context.settings.pool_specs(self.context.model)

    def score(self, network: Network) -> Score:
        batch_size, compute = self.context.settings.batch_test, self.context.compute
        validation = (
            None if self.validation is None else accuracy(network, self.validation, batch_size, compute)
        )
        test = measure(*predict(network, self.test, batch_size, compute))
        return Score(validation, test.accuracy, test.balanced_accuracy)

    @property
    def figure(self) -> str:
        """What headlines and verdicts go by. Plain accuracy would hide a rare class's failure."""
        counts = self.test.class_ids.unique(return_counts=True)[1]
        return BALANCED if counts.max() >= IMBALANCE * counts.min() else "accuracy"

    def recipe(self, spec: ModelSpec, examples: int) -> Recipe:
        """For a set of this many examples, and for its controls of the same size."""
        settings = self.context.settings
        recipe = evaluation_recipe(settings, spec, examples, self.context.flip)
        return replace(recipe, lr=settings.lr_eval or recipe.lr)

    def full_recipe(self, spec: ModelSpec, examples: int, set_examples: int) -> Recipe:
        """For all the training data. It never takes fewer steps than the set does."""
        settings, recipe = self.context.settings, self.recipe(spec, max(set_examples, 1))
        as_long = math.ceil(recipe.steps(set_examples) / replace(recipe, epochs=1).steps(examples))
        return replace(recipe, epochs=settings.full_epochs or max(as_long, FULL_EPOCHS[settings.eval_recipe]))

    def run_trial(self, job: Record, training_data: Examples | None, meter: Meter) -> Record:
        """Carry out a `Trial.record`. The answer's values are the network's `Marks`."""
        context, values = self.context, job.values
        examples = training_data
        if "set" in job.parts:
            examples = ImageSet.of(job.parts["set"], values["tiles"], context.compute.device)
        assert examples is not None
        spec = next(spec for spec in self.pool if spec.label == values["model"])
        seed, recipe = context.seed.at("evaluation", spec.label, values["repeat"]), values["recipe"]
        network = context.fresh_network(seed, spec)
        try:
            flag = f"--lr-eval from {recipe['lr']:g}"
            train(
                network,
                examples,
                RECIPE.validate_python(recipe),
                seed,
                context.compute,
                rate_flag=flag,
                meter=meter,
            )
        except RunError as error:
            raise RunError(f"Could not evaluate {spec.label}. {error}") from error
        splits = {"validation": self.validation, "test": self.test}
        return Record(
            values={name: split and self._figures(network, split) for name, split in splits.items()}
        )

    def _figures(self, network: Network, split: Examples) -> dict[str, object]:
        return asdict(
            measure(*predict(network, split, self.context.settings.batch_test, self.context.compute))
        )
