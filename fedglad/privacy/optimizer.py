"""Opacus's optimiser, with noise that does not follow PyTorch's seed."""

from collections.abc import Iterable, Sequence

import torch
from opacus.optimizers import DPOptimizerFastGradientClipping
from torch import Tensor

from fedglad.privacy.sgd import DpSgd


class PrivateOptimizer(DPOptimizerFastGradientClipping):
    def __init__(self, optimizer: torch.optim.Optimizer, privacy: DpSgd) -> None:
        super().__init__(
            optimizer,
            noise_multiplier=privacy.mechanism.noise_multiplier,
            max_grad_norm=privacy.max_grad_norm,
            expected_batch_size=1,
        )
        self._privacy = privacy

    def release(self, clipped_sums: Iterable[Sequence[Tensor]], lot_size: int) -> None:
        """Leave a lot's noised mean gradient in the parameters, from the sums of its physical batches.

        An empty lot has none of those, and releases noise alone.
        """
        totals = [torch.zeros_like(parameter) for parameter in self.params]
        for sums in clipped_sums:
            torch._foreach_add_(totals, list(sums))
        for parameter, total in zip(self.params, totals, strict=True):
            parameter.grad, parameter.summed_grad = total, None
        self.expected_batch_size = self._privacy.divisor(lot_size)
        self.pre_step()

    def add_noise(self) -> None:
        deviation = self.noise_multiplier * self.max_grad_norm
        for parameter in self.params:
            parameter.grad = self._privacy.secret.noised(parameter.summed_grad, deviation)
            parameter.summed_grad = None  # a clean sum must not outlive its step
