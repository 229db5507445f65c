"""What a task is given: its settings, its data and its batches."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from fedglad.config.sparsity import Sparsity
from fedglad.config.train import TrainSettings
from fedglad.core.compute import Compute
from fedglad.core.errors import InputError
from fedglad.data.dataset import Dataset
from fedglad.models.network import Shape
from fedglad.training.examples import Examples, RealExamples
from fedglad.training.tasks.batches import Batches

MOST_EVALUATIONS = 20
STEPS_BETWEEN_EVALUATIONS = 50

TaskSettings = TypeVar("TaskSettings", bound=TrainSettings)


@dataclass(frozen=True)
class TrainingPlan(Generic[TaskSettings]):
    settings: TaskSettings
    compute: Compute
    dataset: Dataset
    synthetic: dict[str, Any] | None
    """If a synthetic set is trained on, what the summary says of it."""
    training: Examples
    """The whole training split, or the synthetic set. `batches` chooses among its rows."""
    batches: Batches
    held_out: dict[str, RealExamples]
    """Under "test" and, if there is such data, "validation"."""
    fingerprint: str
    """Of the data that is trained on. It lies outside the guarantee."""
    private: bool
    """Whether that folder is under a guarantee: the run's own, or that of its synthetic set."""
    earlier: Path | None = None
    """The run's folder, if it is being resumed."""
    dry_run: bool = False
    """Whether the task will only be timed, and so must enter no ledger."""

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
        return self.dataset.described() | {
            "multi_label": self.dataset.multi_label,
            "shape": list(self.shape),
            "examples": len(self.batches.members),
            "test_images": len(self.held_out["test"]),
        }
