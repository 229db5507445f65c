"""ZCA whitening, for sets that were distilled from whitened data, as MTT's may be."""

import torch
from torch import Tensor

from fedglad.core.errors import InputError
from fedglad.training.examples import Normalisation

REGULARISER = 0.1
"""MTT's, for pixels from 0 to 1."""
MAX_VALUES = 3 * 64 * 64

_ROWS_AT_ONCE = 2048


class Whitening(Normalisation):
    """(pixels − their mean) · (covariance + 0.1 I)^(−1/2), fitted to uint8 training images."""

    def __init__(self, images: Tensor, device: torch.device) -> None:
        if len(images) < 2:
            raise InputError("--zca is fitted to training data, and there is none. Leave --test-only out.")
        if (size := images[0].numel()) > MAX_VALUES:
            raise InputError(f"--zca takes images of up to {MAX_VALUES:,} values, and these have {size:,}.")
        batches = images.flatten(1).split(_ROWS_AT_ONCE)
        mean = torch.stack([batch.sum(0) for batch in batches]).sum(0) / (255 * len(images))
        covariance = torch.zeros(size, size)
        for batch in batches:
            centred = batch / 255 - mean
            covariance.addmm_(centred.T, centred, alpha=1 / (len(images) - 1))
        variances, axes = torch.linalg.eigh(covariance)
        self.mean = mean.view(images.shape[1:]).to(device)
        self._axes, self._scales = axes.to(device), (variances + REGULARISER).sqrt().to(device)

    def apply(self, pixels: Tensor) -> Tensor:
        return self._stretch(pixels - self.mean, 1 / self._scales)

    def undo(self, images: Tensor) -> Tensor:
        return self._stretch(images, self._scales) + self.mean

    def _stretch(self, images: Tensor, factors: Tensor) -> Tensor:
        return ((images.flatten(1) @ self._axes * factors) @ self._axes.T).view(images.shape)
