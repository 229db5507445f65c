"""Trajectory matching (`mtt`; Cazenavette et al., 2022), in constant memory (TESLA; Cui et al., 2023).

SGD on the synthetic set ends at θ₀ − α·Σ gᵢ. Treating the weights at which each gᵢ is taken as constants,
the loss's gradient is a sum over steps. So the steps are taken twice, once to find where they end and once to
differentiate them one at a time.
"""

import copy
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fedglad.core.devices import send
from fedglad.core.seeds import Seed
from fedglad.distillation.latents import MOMENTUM
from fedglad.distillation.objectives.base import Objective, Problem, Queries
from fedglad.distillation.split_backward import Target
from fedglad.models.network import Network
from fedglad.training.trainer import shuffled_batches

SMALLEST_STEP_SIZE = 1e-7


class TrajectoryMatching(Objective):
    """‖θ_end − θ_target‖² / ‖θ₀ − θ_target‖², with a learned step size α."""

    queries = Queries()
    needs_trajectory = True
    rate_flags = ("--lr-lr", "--lr-teacher")

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        assert problem.trajectory is not None
        self.start = problem.trajectory.start
        self.real_step = _flat(problem.trajectory.end) - _flat(self.start)
        self.step_size = torch.tensor(problem.settings.fitting.lr_teacher, device=problem.compute.device)
        self.step_size.requires_grad_()
        self._optimizer = torch.optim.SGD([self.step_size], problem.settings.fitting.lr_lr, MOMENTUM)

    def measure(self, seed: Seed, position: float) -> Target:
        return Unrolling(self, seed)

    def after_step(self) -> None:
        self._optimizer.step()
        self._optimizer.zero_grad()
        self.step_size.detach().clamp_(min=SMALLEST_STEP_SIZE)


@dataclass(frozen=True)
class Unrolling:
    objective: TrajectoryMatching
    seed: Seed

    @property
    def terms(self) -> list[int]:
        return [len(self.objective.problem.picture_labels)]

    def score(self, pictures: Tensor, rows: slice) -> Tensor:
        real_step, step_size = self.objective.real_step, self.objective.step_size
        leaf = pictures.detach().requires_grad_()
        total = torch.zeros_like(real_step)
        for gradient in self._gradients(leaf.detach(), differentiable=False):
            total += gradient
        total.requires_grad_()
        loss = (step_size * total + real_step).square().sum() / real_step.square().sum().clamp(min=1e-30)

        (to_total,) = torch.autograd.grad(loss, total, retain_graph=True)
        to_pictures = torch.zeros_like(leaf)
        for gradient in self._gradients(leaf, differentiable=True):
            to_pictures += torch.autograd.grad(gradient, leaf, to_total)[0]
        # Adds nothing to the value, and gives it that gradient.
        return loss + (to_pictures * (pictures - pictures.detach())).sum()

    def _gradients(self, pictures: Tensor, differentiable: bool) -> Iterator[Tensor]:
        """Each step's flat gradient. The step is taken once the caller has used it."""
        problem = self.objective.problem
        student = copy.deepcopy(self.objective.start).train().requires_grad_(True)
        weights, draws = list(student.parameters()), self.seed.at("draws").generator()
        batches = shuffled_batches(
            len(pictures), problem.settings.fitting.batch_syn or len(pictures), self.seed
        )
        for _ in range(problem.settings.fitting.syn_steps):
            rows = send(next(batches), pictures.device)
            with problem.compute.autocast():
                logits = student(problem.augmentation(pictures[rows], draws), fused=not differentiable)
                entropy = F.cross_entropy(logits, problem.picture_labels[rows])
            gradients = torch.autograd.grad(entropy, weights, create_graph=differentiable)
            yield torch.cat([gradient.flatten() for gradient in gradients])
            with torch.no_grad():
                for weight, gradient in zip(weights, gradients, strict=True):
                    weight.sub_(self.objective.step_size * gradient)
            problem.compute.stop_if_abandoned()


def _flat(network: Network) -> Tensor:
    return torch.cat([weight.detach().flatten() for weight in network.parameters()])
