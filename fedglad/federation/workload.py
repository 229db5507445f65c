"""What a method will cost, from a few timed steps of each kind of its work on this machine."""

from dataclasses import dataclass, field

import numpy as np

from fedglad.federation.context import Context
from fedglad.models.names import ModelSpec
from fedglad.privacy.mechanism import Mechanism
from fedglad.privacy.sgd import DpSgd
from fedglad.training.examples import RealExamples
from fedglad.training.timing import Timer
from fedglad.training.trainer import Recipe


@dataclass(frozen=True)
class Workload:
    """Of all rounds and clients."""

    seconds: dict[str, float] = field(default_factory=dict)
    """By kind of work."""
    upload_bytes: float = 0
    memory_bytes: float = 0
    """Beyond what the timed steps took."""
    set_size: int = 0
    """The images of the final set, which will be evaluated."""

    def __add__(self, other: "Workload") -> "Workload":
        return Workload(
            self.seconds | other.seconds,
            self.upload_bytes + other.upload_bytes,
            self.memory_bytes + other.memory_bytes,
            self.set_size + other.set_size,
        )


class Probe(Timer):
    """Times a method's work on the `data` of all clients, whose `class_counts` are clients × classes."""

    def __init__(
        self, context: Context, data: RealExamples, class_counts: np.ndarray, seconds: float = 0
    ) -> None:
        super().__init__(context.compute, data, min(context.compute.jobs, len(class_counts)), seconds)
        self.context, self.class_counts = context, class_counts

    def training(self, spec: ModelSpec, recipe: Recipe, private: bool = False) -> float:
        """The seconds that training on one example adds."""
        context, privacy = self.context, self.context.settings.privacy
        step, lot = Mechanism(rate=1.0, noise_multiplier=1.0, count=1), min(recipe.batch_size, len(self.data))
        sgd = DpSgd(step, lot, privacy.max_grad_norm, privacy.max_physical_batch_size) if private else None
        return self.per_example(lambda: context.fresh_network(context.seed, spec), recipe, sgd)
