"""The gradient of a private step: sample, clip, sum, add noise once, divide."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from fedglad.core.compute import Compute
from fedglad.models.network import Network
from fedglad.models.sparse import Backward
from fedglad.privacy.gradients import Criterion, ExampleGradients
from fedglad.privacy.sgd import DpSgd
from fedglad.training.augmentation import Augmentation
from fedglad.training.examples import Examples
from fedglad.training.stopwatch import Stopwatch

Penalty = Callable[[Network, Tensor, Tensor], Tensor]
"""A term added to the loss, from the network, a batch's logits and its targets.

A private training passes an empty batch: a term that saw the data would escape the clipping.
"""
DrawBackward = Callable[[torch.Generator], Backward]


@dataclass
class PrivateGradient:
    network: Network
    examples: Examples
    augmentation: Augmentation
    criterion: Criterion
    penalty: Penalty | None
    optimizer: torch.optim.Optimizer
    privacy: DpSgd
    compute: Compute
    stopwatch: Stopwatch

    def __post_init__(self) -> None:
        from fedglad.privacy.optimizer import PrivateOptimizer  # Opacus is slow to import

        no_images, self._no_targets = self.examples.batch(torch.empty(0, dtype=torch.int64))
        shape = no_images.shape[1:]
        self._gradients = ExampleGradients(self.network, shape, self.compute.autocast, self.criterion)
        self._noising = PrivateOptimizer(self.optimizer, self.privacy)

    def accumulate(self, lot: Tensor, draw_backward: DrawBackward) -> None:
        """Leave the lot's noised gradient, and the penalty's exact one, in the parameters."""
        with self.stopwatch.phase("backward"):
            self._noising.release(self._clipped_sums(lot, draw_backward) if len(lot) else (), len(lot))
            if self.penalty:
                no_logits = next(self.network.parameters()).new_empty(0, self.network.classifier.out_features)
                self.penalty(self.network, no_logits, self._no_targets).backward()

    def _clipped_sums(self, lot: Tensor, draw_backward: DrawBackward) -> Iterator[list[Tensor]]:
        draws = self.privacy.secret.draws()
        # One set of channels and one family for the whole lot. With one for each physical batch, an added
        # example would change which of the others share them.
        backward = draw_backward(draws)
        view = self.augmentation.draw(len(lot), draws)

        @contextmanager
        def forward() -> Iterator[None]:
            with self.stopwatch.phase("forward"), backward.recording():
                yield

        for places in torch.arange(len(lot)).split(self.privacy.max_physical_batch_size):
            with self.stopwatch.phase("data"):
                images, targets = self.examples.batch(lot[places])
                images = view.apply(images, places)
            yield self._gradients(images, targets, draws, forward).clipped_sum(self.privacy.max_grad_norm)
            self.compute.stop_if_abandoned()
