"""Timing work whose results are thrown away, to estimate what a run will cost."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from fedglad.core.compute import Compute
from fedglad.models.network import Network
from fedglad.privacy.sgd import DpSgd
from fedglad.training.examples import RealExamples
from fedglad.training.trainer import Recipe, Trainer

Work = Callable[[], object]


@dataclass
class Timer:
    compute: Compute
    data: RealExamples
    jobs: int
    least_seconds: float = 0
    """Work is repeated for this long."""

    def alone(self, work: Work) -> float:
        """The seconds of one call that has the machine to itself, as the server's work does."""

        def timed() -> float:
            began = time.perf_counter()
            work()
            if device.type != "cpu":
                torch.accelerator.synchronize(device)
            return time.perf_counter() - began

        device = self.compute.device
        timed()  # the first call builds kernels and plans
        times = [timed()]
        while sum(times) < self.least_seconds:
            times.append(timed())
        return sum(times) / len(times)

    def shared(self, prepare: Callable[[], Work]) -> float:
        """The seconds that one call adds while every job makes such calls, as clients do."""
        tasks = [lambda: self.alone(prepare())] * self.jobs
        return sum(self.compute.run(tasks, [1] * self.jobs)) / self.jobs**2

    def per_example(self, build: Callable[[], Network], recipe: Recipe, sgd: DpSgd | None = None) -> float:
        """The seconds that training such a network on one example adds."""
        rows = torch.arange(min(recipe.batch_size, len(self.data)))

        def prepare() -> Work:
            trainer, draws = Trainer(build(), self.data, recipe, self.compute, privacy=sgd), torch.Generator()
            return lambda: trainer.step(rows, 1e-6, draws)

        return self.shared(prepare) / len(rows)
