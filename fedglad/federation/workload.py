"""What a method will cost, from a few timed steps of each kind of its work on this machine."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch

from fedglad.federation.context import Context
from fedglad.models.names import ModelSpec
from fedglad.privacy.mechanism import Mechanism
from fedglad.privacy.sgd import DpSgd
from fedglad.training.examples import RealExamples
from fedglad.training.trainer import Recipe, Trainer

Work = Callable[[], object]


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


@dataclass
class Probe:
    """Times work whose results are thrown away."""

    context: Context
    data: RealExamples
    """That of all clients."""
    class_counts: np.ndarray
    """Clients × classes."""
    least_seconds: float = 0
    """Work is repeated for this long."""

    @property
    def jobs(self) -> int:
        return min(self.context.compute.jobs, len(self.class_counts))

    def alone(self, work: Work) -> float:
        """The seconds of one call that has the machine to itself, as the server's work does."""

        def timed() -> float:
            began = time.perf_counter()
            work()
            if device.type != "cpu":
                torch.accelerator.synchronize(device)
            return time.perf_counter() - began

        device = self.context.compute.device
        timed()  # the first call builds kernels and plans
        times = [timed()]
        while sum(times) < self.least_seconds:
            times.append(timed())
        return sum(times) / len(times)

    def shared(self, prepare: Callable[[], Work]) -> float:
        """The seconds that one call adds while every job makes such calls, as clients do."""
        tasks = [lambda: self.alone(prepare())] * self.jobs
        return sum(self.context.compute.run(tasks, [1] * self.jobs)) / self.jobs**2

    def training(self, spec: ModelSpec, recipe: Recipe, private: bool = False) -> float:
        """The seconds that training on one example adds."""
        context, privacy = self.context, self.context.settings.privacy
        rows = torch.arange(min(recipe.batch_size, len(self.data)))
        step = Mechanism(rate=1.0, noise_multiplier=1.0, count=1)
        sgd = DpSgd(step, len(rows), privacy.max_grad_norm, privacy.max_physical_batch_size)

        def prepare() -> Work:
            network, draws = context.fresh_network(context.seed, spec), context.seed.generator()
            trainer = Trainer(network, self.data, recipe, context.compute, privacy=sgd if private else None)
            return lambda: trainer.step(rows, 1e-6, draws)

        return self.shared(prepare) / len(rows)
