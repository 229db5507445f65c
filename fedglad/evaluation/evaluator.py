"""Train a fresh network on a set, and score it on real data."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch
from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from fedglad.config.distill import DistillSettings
from fedglad.core.compute import Compute
from fedglad.core.errors import RunError
from fedglad.core.meter import UNWATCHED, Meter
from fedglad.core.records import Record
from fedglad.core.seeds import Seed
from fedglad.data.dataset import Dataset, Site
from fedglad.distillation.source import Source
from fedglad.evaluation.metrics import Metrics, Scores, accuracies, measure
from fedglad.evaluation.probe import LinearProbe
from fedglad.evaluation.recipes import FULL_EPOCHS, evaluation_recipe
from fedglad.evaluation.tables import BALANCED
from fedglad.models.backbone_network import Pretrained
from fedglad.models.build import build_model
from fedglad.models.names import ModelSpec
from fedglad.models.network import Network, Shape
from fedglad.training.examples import Examples, ImageSet, Normalisation, RealExamples
from fedglad.training.inference import predict
from fedglad.training.stacked import Stacker, Training
from fedglad.training.trainer import Recipe, train

IMBALANCE = 1.25
"""Test data is imbalanced if a class has this many times the images of another."""

RECIPE: TypeAdapter[Recipe | LinearProbe] = TypeAdapter(Recipe | LinearProbe)


def trial(
    spec: ModelSpec, recipe: Recipe | LinearProbe, repeat: int, images: ImageSet | None, real: bool
) -> Record:
    """One network's training, as a job that can travel. No `images` stands for all the training data.

    `real` marks a job whose answer depends on the clients' data.
    """
    values = {"model": spec.label, "recipe": to_jsonable_python(recipe), "repeat": repeat, "real": real}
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
    sites: tuple[Site, ...] = ()

    @classmethod
    def of(
        cls, settings: DistillSettings, compute: Compute, data: Dataset, normalisation: Normalisation
    ) -> Self:
        training, validation = (
            RealExamples.of(split, normalisation) if split else None
            for split in (data.train, data.validation)
        )
        test = RealExamples.of(data.test, normalisation)
        return cls(settings, compute, len(data.classes), data.flip, training, validation, test, data.sites)

    @property
    def shape(self) -> Shape:
        _, channels, height, width = self.test.split_images.shape
        return channels, height, width

    @property
    def seed(self) -> Seed:
        return Seed(self.settings.compute.seed)

    @property
    def model(self) -> ModelSpec:
        """The architecture that the pool calls S."""
        return self.settings.network.spec(self.shape[1])

    @property
    def pool(self) -> list[ModelSpec]:
        return self.settings.evaluation.pool_specs(self.model) if len(self.test) else []

    @property
    def figure(self) -> str:
        """The metric that tables and verdicts use. Plain accuracy would hide a rare class's failure."""
        counts = self.test.class_ids.unique(return_counts=True)[1]
        return BALANCED if len(counts) and counts.max() >= IMBALANCE * counts.min() else "accuracy"

    def source(self, examples: Examples) -> Source:
        return Source(examples, self.classes, self.compute)

    def recipe(self, spec: ModelSpec, examples: int) -> Recipe:
        """For a set of this many examples, and for its controls of the same size."""
        return evaluation_recipe(self.settings, spec, examples, self.flip)

    def full_recipe(self, spec: ModelSpec, examples: int, set_examples: int) -> Recipe:
        """For all the training data. It never takes fewer steps than the set does."""
        settings, recipe = self.settings, self.recipe(spec, max(set_examples, 1))
        as_long = math.ceil(recipe.steps(set_examples) / replace(recipe, epochs=1).steps(examples))
        return replace(recipe, epochs=max(as_long, FULL_EPOCHS[settings.evaluation.eval_recipe]))

    def network(self, spec: ModelSpec, seed: Seed) -> Network:
        network = build_model(spec, self.shape, self.classes, seed.generator(), self.test.normalisation)
        return network.to(self.compute.device)

    def train(
        self,
        spec: ModelSpec,
        examples: Examples,
        recipe: Recipe | LinearProbe,
        seed: Seed,
        meter: Meter = UNWATCHED,
    ) -> Network:
        network = self.network(spec, seed)
        if isinstance(recipe, LinearProbe):
            assert isinstance(network, Pretrained)
            recipe.fit(network, examples, self.test.normalisation, self.compute)
            return network
        flag = f"--lr-eval from {recipe.lr:g}"
        try:
            train(network, examples, recipe, seed, self.compute, rate_flag=flag, meter=meter)
        except RunError as error:
            raise RunError(f"Could not evaluate {spec.label}. {error}") from error
        return network

    def measure(self, network: Network, examples: Examples) -> Metrics:
        return measure(*predict(network, examples, self.settings.evaluation.batch_test, self.compute))

    def score(self, network: Network) -> dict[str, float | None]:
        """The accuracies that are reported of a model that was trained elsewhere."""
        validation = self.measure(network, self.validation)["accuracy"] if self.validation else None
        test = self.measure(network, self.test)
        return {"validation": validation, "test": test["accuracy"], "balanced_test": test[BALANCED]}

    def test_scores(self, network: Network) -> Scores:
        """On all the test data, and on that of each site that has its own."""
        logits, labels = (
            x.cpu() for x in predict(network, self.test, self.settings.evaluation.batch_test, self.compute)
        )
        rows = {site.name: torch.from_numpy(site.test) for site in self.sites if len(site.test)}
        sites = {name: accuracies(logits[own], labels[own]) for name, own in rows.items()}
        return {"test": measure(logits, labels), "sites": sites}

    def training_of(self, site: Site) -> RealExamples:
        if site.held_out is not None:
            return RealExamples.of(site.held_out, self.test.normalisation)
        assert self.training is not None
        return self.training.subset(torch.from_numpy(site.train))

    def run_trial(self, job: Record, meter: Meter = UNWATCHED) -> Record:
        """The `Scores` of a `trial`."""
        return self.trial_scores(self.train(*self._unpacked(job), meter))

    def trial_scores(self, network: Network) -> Record:
        validation = self.validation and self.measure(network, self.validation)
        return Record(values={"validation": validation} | self.test_scores(network))

    def stacker(self, jobs: Sequence[Record]) -> Stacker:
        """For the trials, by their places."""
        trainings = dict[Hashable, Training]()
        for place, job in enumerate(jobs):
            spec, examples, recipe, seed = self._unpacked(job)
            if isinstance(recipe, Recipe) and not spec.pretrained:
                kind = f"{spec.label} on {sorted(job.parts.get('set', ()))}"  # soft labels or hard ones
                trainings[place] = Training(kind, partial(self.network, spec, seed), examples, recipe, seed)
        return Stacker(trainings, self.compute)

    def _unpacked(self, job: Record) -> tuple[ModelSpec, Examples, Recipe | LinearProbe, Seed]:
        """The sets of a repeat share its seed, so comparisons are paired."""
        values, specs = job.values, {spec.label: spec for spec in self.pool}
        examples: Examples | None = self.training
        if job.parts:
            examples = ImageSet.of(job.parts["set"], values["tiles"], self.compute.device)
        elif "site" in values:
            examples, specs = self.training_of(self.sites[values["site"]]), {self.model.label: self.model}
        assert examples is not None
        seed = self.seed.at("evaluation", values["model"], values["repeat"])
        return specs[values["model"]], examples, RECIPE.validate_python(values["recipe"]), seed
