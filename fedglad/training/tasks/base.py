"""What the run loop asks of a task. The loop owns checkpoints, resuming, stopping and the logs."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from torch import Tensor, nn

from fedglad.config.sparsity import TOO_NARROW
from fedglad.config.train import GenerativeSettings
from fedglad.core.records import Record
from fedglad.core.seeds import Seed
from fedglad.events import Listener, Notice
from fedglad.models.kernel.binding import backend_name
from fedglad.models.sparse import pays
from fedglad.training.stopwatch import Stopwatch
from fedglad.training.tasks.plan import TaskSettings, TrainingPlan
from fedglad.training.tasks.state import RunningMeans, optimizer_state, restore_optimizer
from fedglad.training.trainer import Recipe, Trainer

GRID_SAMPLES = 64
GRIDS = 5
MODEL, OPTIMIZER = "model", "optimizer"

Generative = TypeVar("Generative", bound=GenerativeSettings)


class Task(ABC, Generic[TaskSettings]):
    """A task is built before anything is written, so its constructor is the place to refuse bad input."""

    file: ClassVar[str]
    """The name of what `finish` writes."""
    unscored: ClassVar[frozenset[str]] = frozenset({"privacy", "backbones", "conditional", "trained_on"})
    """The keys from `finish` that owe nothing to held-out data."""
    rate_flags: ClassVar[str] = "--lr"
    """What to lower if the training diverges."""
    label: str
    """What is trained, for messages and the summary."""

    def __init__(self, plan: TrainingPlan[TaskSettings], listener: Listener) -> None:
        self.plan, self.settings, self.seed = plan, plan.settings, Seed(plan.settings.compute.seed)
        self.stopwatch = Stopwatch(plan.compute.device)
        """`step` times its "data", "forward" and "backward" with it."""
        self.means, self._listener = RunningMeans(), listener
        self.networks: dict[str, nn.Module] = {}
        self.trainers: dict[str, Trainer] = {}
        """Checkpoints hold the networks, and the trainers' optimisers, under these names."""

    def add_trainer(self, name: str, network: nn.Module, recipe: Recipe, label: str, **how: Any) -> Trainer:
        """`how` are the trainer's own options."""
        plan, sparsity = self.plan, recipe.sparsity
        if not (sparsity.dense or any(pays(sparsity.lowest, weight) for weight in network.parameters())):
            self._listener(Notice(TOO_NARROW.format(label)))
        trainer = Trainer(network, plan.training, recipe, plan.compute, stopwatch=self.stopwatch, **how)
        self.trainers[name] = trainer
        return trainer

    @abstractmethod
    def step(self, step: int) -> None:
        """Take the step of this number, from 0. Its draws must follow from the seed and that number."""

    @abstractmethod
    def measure(self, steps_done: int) -> dict[str, Any]:
        """The figures to log, as JSON values. Measuring must not change the course of the training."""

    def check_finite(self) -> None:
        for trainer in self.trainers.values():
            trainer.check_finite(self.rate_flags)

    def state(self) -> Record:
        """All that a resume needs. Raises RunError if the training has diverged."""
        self.check_finite()
        record = Record({name: dict(network.state_dict()) for name, network in self.networks.items()})
        for name, trainer in self.trainers.items():
            record |= optimizer_state(trainer.optimizer, name)
        return record | self.means.state()

    def restore(self, record: Record) -> None:
        """Take back what `state` gave."""
        for name, network in self.networks.items():
            network.load_state_dict(record.parts[name])
        for name, trainer in self.trainers.items():
            restore_optimizer(trainer.optimizer, record, name)
        self.means.restore(record)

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
