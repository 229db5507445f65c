"""The gradient of a private step: sample, clip, sum, add noise once, divide."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fedglad.models.network import Network
from fedglad.privacy.gradients import ExampleGradients
from fedglad.privacy.sgd import DpSgd

if TYPE_CHECKING:
    from fedglad.training.trainer import Trainer


class PrivateGradient:
    def __init__(self, trainer: "Trainer", privacy: DpSgd) -> None:
        from fedglad.privacy.optimizer import PrivateOptimizer

        if not isinstance(trainer.network, Network) or trainer.loss:
            raise ValueError("DP-SGD takes a classifier and a criterion, and no loss of one's own.")
        trainer.sparsity.check_private()
        self._trainer, self._network, self._privacy = trainer, trainer.network, privacy
        no_images, self._no_targets = trainer.examples.batch(torch.empty(0, dtype=torch.int64))
        _, channels, height, width = no_images.shape
        self._gradients = ExampleGradients(
            trainer.network, (channels, height, width), trainer.compute.autocast, trainer.criterion
        )
        self._optimizer = PrivateOptimizer(trainer.optimizer, privacy)

    def accumulate(self, lot: Tensor, keep: float) -> None:
        """Leave the lot's noised gradient, and the penalty's exact one, in the parameters."""
        trainer, network = self._trainer, self._network
        with trainer.stopwatch.phase("backward"):
            self._optimizer.release(self._clipped_sums(lot, keep) if len(lot) else (), len(lot))
            if trainer.penalty:
                no_logits = trainer.parameters[0].new_empty(0, network.classifier.out_features)
                trainer.penalty(network, no_logits, self._no_targets).backward()

    def _clipped_sums(self, lot: Tensor, keep: float) -> Iterator[list[Tensor]]:
        trainer, privacy, draws = self._trainer, self._privacy, self._privacy.secret.draws()
        # One set of channels and one family for the whole lot. With one for each physical batch, an added
        # example would change which of the others share them.
        backward = trainer.backward(keep, draws)
        view = trainer.augmentation.draw(len(lot), draws)

        @contextmanager
        def forward() -> Iterator[None]:
            with trainer.stopwatch.phase("forward"), backward.recording():
                yield

        for places in torch.arange(len(lot)).split(privacy.max_physical_batch_size):
            with trainer.stopwatch.phase("data"):
                images, targets = trainer.examples.batch(lot[places])
                images = view.apply(images, places)
            yield self._gradients(images, targets, draws, forward).clipped_sum(privacy.max_grad_norm)
            trainer.compute.stop_if_abandoned()
