"""Everything that is read, chosen and checked before a training writes anything."""

import math
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

from fedglad.config.sparsity import Sparsity
from fedglad.config.train import GenerativeSettings, TrainSettings
from fedglad.core.compute import Compute
from fedglad.core.errors import InputError
from fedglad.core.seeds import Seed
from fedglad.data.attributes import Needs
from fedglad.data.dataset import Dataset, Split
from fedglad.data.loading import load_dataset
from fedglad.events import Listener, Notice
from fedglad.models.network import Shape
from fedglad.runs.folder import RunFolder
from fedglad.runs.hardware import choose_device
from fedglad.runs.identity import split_digest
from fedglad.runs.manifest import digest
from fedglad.runs.origins import data_of
from fedglad.runs.reading import is_synthetic, read_synthetic
from fedglad.runs.stored import StoredSet
from fedglad.training.examples import Examples, Normalisation, RealExamples
from fedglad.training.tasks.batches import FIXED, Batches, check_points, choose_rows, some_of

MOST_EVALUATIONS = 20
STEPS_BETWEEN_EVALUATIONS = 50

TaskSettings = TypeVar("TaskSettings", bound=TrainSettings)


@dataclass(frozen=True)
class TrainingPlan(Generic[TaskSettings]):
    settings: TaskSettings
    compute: Compute
    dataset: Dataset
    synthetic: StoredSet | None
    training: Examples
    """The whole training split, or the synthetic set. `batches` chooses among its rows."""
    batches: Batches
    held_out: dict[str, RealExamples]
    """Under "test" and, if there is such data, "validation"."""
    earlier: RunFolder | None
    """The run's folder, if it is being resumed."""
    private: bool
    """Whether that folder is under a guarantee: the run's own, or that of its synthetic set."""

    @property
    def shape(self) -> Shape:
        _, channels, height, width = self.dataset.test.images.shape
        return channels, height, width

    @property
    def steps(self) -> int:
        return self.settings.steps or (self.settings.epochs or 0) * self.batches.per_epoch

    @property
    def epochs(self) -> int:
        """With --steps, the last may be cut short."""
        return math.ceil(self.steps / self.batches.per_epoch)

    @property
    def evaluate_every(self) -> int:
        """In steps."""
        if self.settings.evaluate_every:
            return self.settings.evaluate_every
        if self.settings.epochs:
            return math.ceil(self.settings.epochs / MOST_EVALUATIONS) * self.batches.per_epoch
        return max(math.ceil(self.steps / MOST_EVALUATIONS), STEPS_BETWEEN_EVALUATIONS)

    def kept(self, sparsity: Sparsity, step: int) -> float:
        return sparsity.kept(step, self.batches.per_epoch, self.epochs)

    def check_sparsity(self, sparsity: Sparsity) -> None:
        """Refuse a schedule that the run is too short to reach."""
        if not sparsity.dense and all(self.kept(sparsity, step) == 1 for step in range(self.steps)):
            raise InputError(
                f"No step of this run would be sparse: it has {self.steps:,}, and an epoch has "
                f"{self.batches.per_epoch:,}. Train for longer, or let the schedule start sooner."
            )

    def describe_data(self) -> dict[str, Any]:
        dataset = self.dataset
        return {
            "name": dataset.name,
            "classes": list(dataset.classes),
            "multi_label": dataset.multi_label,
            "shape": list(self.shape),
            "mean": list(dataset.mean),
            "std": list(dataset.std),
            "preprocessing": dataset.preprocessing,
            "examples": len(self.batches.members),
            "test_images": len(self.held_out["test"]),
        }

    def fingerprint(self) -> str:
        """Of the data that is trained on. It lies outside the guarantee."""
        return digest(self.synthetic.images.tensors()) if self.synthetic else split_digest(self.dataset.train)


def make_plan(
    settings: TaskSettings, listener: Listener, earlier: RunFolder | None = None
) -> TrainingPlan[TaskSettings]:
    device = choose_device(settings.device)
    settings, synthetic = _with_synthetic(settings.model_copy(update={"device": str(device)}), listener)
    needs: Needs = "images" if isinstance(settings, GenerativeSettings) else "labels"
    private = bool(getattr(settings, "epsilon", None) or (synthetic and synthetic.manifest.get("privacy")))
    needs = "classes" if synthetic else needs
    dataset = load_dataset(settings.undivided(), listener, needs=needs, private=private)
    training = (
        synthetic.for_dataset(dataset, device, listener)
        if synthetic
        else real_examples(dataset, dataset.train, device)
    )

    rows = choose_rows(len(training), settings)
    removed = check_points(settings.removed_rows, rows, "--remove-points")
    batches = Batches(rows, settings.batch_size, settings.poisson, Seed(settings.seed).at("batches"), removed)
    if len(removed) == len(rows):
        raise InputError("--remove-points leaves nothing to train on. Remove fewer.")

    test = real_examples(dataset, dataset.test, device)
    held_out = {"test": test.subset(some_of(len(test), settings.test_size or len(test), FIXED.at("test")))}
    if dataset.validation:
        held_out = {"validation": real_examples(dataset, dataset.validation, device)} | held_out
    compute = Compute(device, settings.precision)
    return TrainingPlan(settings, compute, dataset, synthetic, training, batches, held_out, earlier, private)


def real_examples(dataset: Dataset, split: Split, device: torch.device) -> RealExamples:
    return RealExamples.of(split, Normalisation(dataset.mean, dataset.std, device))


def _with_synthetic(settings: TaskSettings, listener: Listener) -> tuple[TaskSettings, StoredSet | None]:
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
    stored, settings = read_synthetic(path), settings.model_copy(update=update)
    return data_of(stored, settings), stored
