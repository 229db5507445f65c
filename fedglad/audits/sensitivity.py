"""What single examples do to one step, at given weights (Thudi et al., 2024, "Gradients Look Alike")."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedglad.privacy.gradients import ExampleGradients
from fedglad.privacy.mechanism import step_cost
from fedglad.training.examples import Examples

_VALUES_AT_ONCE = 1 << 23
_EXAMPLES_AT_ONCE = 64

Figures = dict[str, Tensor]
"""By name, a figure for each example. NaN is undefined."""


@dataclass(frozen=True)
class Step:
    """The private step that is examined."""

    max_grad_norm: float
    noise_multiplier: float
    rate: float
    expected_size: float
    order: int

    def cost(self, clipped_norms: Tensor) -> Tensor:
        signal = clipped_norms.numpy() / (self.noise_multiplier * self.max_grad_norm)
        return torch.from_numpy(step_cost(self.rate, signal, self.order))

    def worst_cases(self, batch_size: int) -> dict[str, float | None]:
        """The most that any example could reach. Under `mean`, it points against all the others."""
        bound = self.max_grad_norm
        return {
            "clipped_norm": bound,
            "sum_sensitivity": bound / self.expected_size,
            "mean_sensitivity": 2 * bound / batch_size if batch_size > 1 else None,
            "step_cost": float(self.cost(torch.tensor([bound], dtype=torch.float64))),
        }


@dataclass(frozen=True)
class Sensitivities:
    """Measures each example's effect on a step, in two passes, so memory does not grow with the batch."""

    gradients: ExampleGradients
    examples: Examples
    step: Step

    def measure(self, batch: Tensor, alternatives: Sequence[Tensor]) -> Figures:
        """The Rényi target is `batch` without the example, and the `alternatives` are the α other batches."""
        size, total = len(batch), self._sum(batch)
        by_sum, by_mean = _Renyi(), _Renyi()
        for other in alternatives:
            by_sum.add(gradient := self._sum(other))
            by_mean.add(gradient / max(len(other), 1))
        remaining = size - 1 or torch.nan
        pieces = []
        for norms, rows in self._passes(batch):
            rows = rows.cpu().double()
            clipped, without = rows.norm(dim=1), total - rows
            pieces.append(
                {
                    "norm": norms.cpu().double(),
                    "clipped_norm": clipped,
                    "sum_sensitivity": clipped / self.step.expected_size,
                    "mean_sensitivity": (rows - total / size).norm(dim=1) / remaining,
                    "step_cost": self.step.cost(clipped),
                    "renyi_sum": by_sum.sensitivity(without),
                    "renyi_mean": by_mean.sensitivity(without / remaining),
                }
            )
        return {name: torch.cat([piece[name] for piece in pieces]) for name in pieces[0]}

    def clipped_rows(self, batch: Tensor) -> Tensor:
        return torch.cat([rows.cpu() for _, rows in self._passes(batch)])

    @property
    def parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.gradients.parameters)

    def _passes(self, batch: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        for rows in self._split(batch):
            each = self.gradients(*self.examples.batch(rows))
            yield each.norms(), each.clipped_rows(self.step.max_grad_norm)

    def _sum(self, batch: Tensor) -> Tensor:
        """In double precision: the sensitivities are small differences of large sums."""
        total = torch.zeros(self.parameters, dtype=torch.float64)
        for rows in self._split(batch):
            parts = self.gradients(*self.examples.batch(rows)).clipped_sum(self.step.max_grad_norm)
            total += torch.cat([part.flatten() for part in parts]).cpu()
        return total

    def _split(self, batch: Tensor) -> Sequence[Tensor]:
        size = min(max(_VALUES_AT_ONCE // self.parameters, 1), _EXAMPLES_AT_ONCE)
        return batch.split(size) if len(batch) else ()


class _Renyi:
    """Σ‖G_k‖² − (α − 1)‖g‖² − ‖ΣG_k − (α − 1)g‖², for batch gradients G_1 … G_α and each target g."""

    def __init__(self) -> None:
        self._total: Tensor | float = 0.0
        self._squares, self._order = 0.0, 0

    def add(self, gradient: Tensor) -> None:
        self._total = self._total + gradient
        self._squares += float(gradient.square().sum())
        self._order += 1

    def sensitivity(self, targets: Tensor) -> Tensor:
        others = self._order - 1
        apart = self._total - others * targets
        return self._squares - others * targets.square().sum(1) - apart.square().sum(1)
