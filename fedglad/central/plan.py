"""Everything that is read, chosen and checked before a training writes anything."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from fedglad.central.origins import data_of
from fedglad.central.selection import FIXED, Batches, check_points, choose_rows, some_of
from fedglad.compute import Compute
from fedglad.config.train import TrainSettings
from fedglad.data.dataset import Dataset, Split
from fedglad.data.loading import load_dataset
from fedglad.distillation.spaces import Canvas
from fedglad.errors import InputError
from fedglad.events import Listener, Notice, ignore
from fedglad.experiment.hardware import choose_device
from fedglad.experiment.identity import split_digest
from fedglad.experiment.plan import examples
from fedglad.models.build import build_model
from fedglad.models.network import Network, Shape
from fedglad.privacy.accounting import Demand, calibrate
from fedglad.privacy.data import check_whole, check_window
from fedglad.privacy.layers import check_apart, repair
from fedglad.privacy.mechanism import Mechanism
from fedglad.runs.manifest import digest
from fedglad.runs.reading import is_synthetic, read_synthetic
from fedglad.runs.sets import as_tensors
from fedglad.runs.stored import StoredSet
from fedglad.seeds import Seed
from fedglad.training.augmentation import Augmentation
from fedglad.training.examples import Examples, Normalisation, RealExamples

WEIGHTS = "weights"
MOST_EVALUATIONS = 20


@dataclass(frozen=True)
class TrainingPlan:
    settings: TrainSettings
    compute: Compute
    dataset: Dataset
    synthetic: StoredSet | None
    training: Examples
    """The whole training split, or the synthetic set. `batches` chooses among its rows."""
    batches: Batches
    held_out: dict[str, RealExamples]
    """Under "test" and, if there is such data, "validation"."""

    @property
    def shape(self) -> Shape:
        _, channels, height, width = self.dataset.test.images.shape
        return channels, height, width

    @property
    def label(self) -> str:
        return self.settings.model_spec(self.shape[1]).label

    @property
    def steps(self) -> int:
        return self.settings.epochs * self.batches.per_epoch

    @property
    def evaluate_every(self) -> int:
        """In steps."""
        return math.ceil(self.settings.epochs / MOST_EVALUATIONS) * self.batches.per_epoch

    def network(self, listener: Listener) -> Network:
        """At its starting weights."""
        settings, draws = self.settings, Seed(self.settings.seed).at("weights").generator()
        network = build_model(
            settings.model_spec(self.shape[1]), self.shape, len(self.dataset.classes), draws
        )
        if settings.epsilon is not None and (replaced := repair(network)):
            listener(Notice(f"Replaced {replaced} batch norms with group norms: DP cannot mix examples."))
        return network.to(self.compute.device)

    def mechanism(self) -> Mechanism | None:
        """The noise that spends the whole budget in all the steps."""
        if self.settings.epsilon is None:
            return None
        demand = Demand(self.batches.rate, self.steps)
        return calibrate({WEIGHTS: demand}, self.settings.epsilon, self.settings.delta)[WEIGHTS]

    def fingerprint(self) -> str:
        """Of the data that is trained on. It lies outside the guarantee."""
        return (
            digest(as_tensors(self.synthetic.images)) if self.synthetic else split_digest(self.dataset.train)
        )


def make_plan(settings: TrainSettings, listener: Listener) -> TrainingPlan:
    Augmentation.parse(settings.dsa_strategy, flip=True)
    device = choose_device(settings.device)
    settings, synthetic = _with_synthetic(settings.model_copy(update={"device": str(device)}), listener)
    dataset = load_dataset(settings.undivided(), listener)
    if settings.epsilon is not None:
        check_whole(dataset)
        check_window(dataset, settings.window)
    training = (
        synthetic.for_dataset(dataset, device, listener)
        if synthetic
        else real_examples(dataset, dataset.train, device)
    )

    rows = choose_rows(len(training), settings)
    removed = check_points(settings.remove_points, rows, "--remove-points")
    poisson = settings.batches == "poisson" or (settings.batches == "auto" and settings.epsilon is not None)
    batches = Batches(rows, settings.batch_size, poisson, Seed(settings.seed).at("batches"), removed)
    if len(removed) == len(rows):
        raise InputError("--remove-points leaves nothing to train on. Remove fewer.")

    test = real_examples(dataset, dataset.test, device)
    held_out = {"test": test.subset(some_of(len(test), settings.test_size or len(test), FIXED.at("test")))}
    if dataset.validation:
        held_out = {"validation": real_examples(dataset, dataset.validation, device)} | held_out
    plan = TrainingPlan(
        settings, Compute(device, settings.precision), dataset, synthetic, training, batches, held_out
    )
    with torch.device("meta"):  # a model that cannot take these images is refused now
        build_model(settings.model_spec(plan.shape[1]), plan.shape, len(dataset.classes), Seed(0).generator())
    if settings.epsilon is not None:
        check_apart(plan.network(ignore), plan.shape)
    return plan


def real_examples(dataset: Dataset, split: Split, device: torch.device) -> RealExamples:
    _, channels, side, _ = split.images.shape
    canvas = Canvas((channels, side, side), Normalisation(dataset.mean, dataset.std, device), False)
    return examples(split, canvas, device)


def _with_synthetic(settings: TrainSettings, listener: Listener) -> tuple[TrainSettings, StoredSet | None]:
    """The set to train on, if any, and settings that name the real data to test on."""
    update: dict[str, Any] = {}
    path = settings.synthetic
    if path is None and settings.data_path and is_synthetic(settings.data_path):
        if not read_synthetic(settings.data_path).manifest:  # bare tensors may well be real data
            return settings, None
        path, update = settings.data_path, {"synthetic": settings.data_path, "data_path": None}
        listener(Notice(f"{path} is a synthetic set, so it is taken as --synthetic."))
    if path is None:
        return settings, None
    if settings.epsilon is not None:
        raise InputError(
            "--epsilon would protect the synthetic images, and not the real ones behind them. "
            "Leave it out: a set from `fedglad distill --epsilon` passes its guarantee on."
        )
    stored, settings = read_synthetic(path), settings.model_copy(update=update)
    return data_of(stored, settings), stored
