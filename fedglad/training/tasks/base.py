"""What the run loop asks of a task. The loop owns checkpoints, resuming, stopping and the logs."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from torch import Tensor, nn

from fedglad.config.sparsity import TOO_NARROW, Sparsity
from fedglad.config.train import GenerativeSettings
from fedglad.core.records import Record
from fedglad.core.seeds import Seed
from fedglad.events import Listener, Notice
from fedglad.models.kernel.binding import backend_name
from fedglad.models.sparse import pays
from fedglad.training.stopwatch import Stopwatch
from fedglad.training.tasks.plan import TaskSettings, TrainingPlan

GRID_SAMPLES = 64
GRIDS = 5

Generative = TypeVar("Generative", bound=GenerativeSettings)


class Task(ABC, Generic[TaskSettings]):
    """A task is built before anything is written, so its constructor is the place to refuse bad input."""

    file: ClassVar[str]
    """The name of what `finish` writes."""
    unscored: ClassVar[frozenset[str]] = frozenset({"privacy", "backbones", "conditional", "trained_on"})
    """The keys from `finish` that owe nothing to held-out data."""
    label: str
    """What is trained, for messages and the summary."""

    def __init__(self, plan: TrainingPlan[TaskSettings], listener: Listener) -> None:
        self.plan, self.settings, self.seed = plan, plan.settings, Seed(plan.settings.compute.seed)
        self.stopwatch = Stopwatch(plan.compute.device)
        """`step` times its "data", "forward" and "backward" with it."""

    @staticmethod
    def warn_if_dense(sparsity: Sparsity, network: nn.Module, label: str, listener: Listener) -> None:
        if not (sparsity.dense or any(pays(sparsity.lowest, weight) for weight in network.parameters())):
            listener(Notice(TOO_NARROW.format(label)))

    @abstractmethod
    def step(self, step: int) -> None:
        """Take the step of this number, from 0. Its draws must follow from the seed and that number."""

    @abstractmethod
    def measure(self, steps_done: int) -> dict[str, Any]:
        """The figures to log, as JSON values. Measuring must not change the course of the training."""

    @abstractmethod
    def state(self) -> Record:
        """All that a resume needs. Raises RunError if the training has diverged."""

    @abstractmethod
    def restore(self, record: Record) -> None:
        """Take back what `state` gave."""

    @abstractmethod
    def finish(self, folder: Path, figures: dict[str, Any]) -> dict[str, Any]:
        """Write `file`, and return the task's own keys of the summary. `figures` are the last measured."""

    def backend(self) -> str:
        """The kind of kernels that compute it."""
        return backend_name(self.plan.compute.device)

    def enter(self, folder: Path) -> None:
        """Called once the folder is claimed, before anything else is written there."""

    def continue_from(self, step: int) -> int:
        """The step to take next, when the last checkpoint has this many behind it."""
        return step

    def notices(self) -> Iterable[str]:
        """What the user should know before the first step."""
        return ()


class GenerativeTask(Task[Generative]):
    @property
    def sample_every(self) -> int:
        return self.settings.sample_every or math.ceil(self.plan.steps / GRIDS)

    @abstractmethod
    def samples(self) -> Tensor:
        """GRID_SAMPLES images, 0 black and 1 white, from the same draws each time."""
