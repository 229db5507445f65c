"""A small discriminator, for training a generator without any pretrained network."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

from fedglad.models.network import Shape

LAST_SIDE = 4
SLOPE = 0.2
FIRST_ITERATIONS = 15


class _SpectralNorm(nn.Module):
    """PyTorch's own, with the same buffers, but without `vdot`, which Apple's GPUs lack."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        matrix = weight.detach().flatten(1)
        self._u, self._v = (nn.Buffer(F.normalize(torch.randn(size), dim=0)) for size in matrix.shape)
        for _ in range(FIRST_ITERATIONS):
            self._iterate(matrix)

    def forward(self, weight: Tensor) -> Tensor:
        matrix = weight.flatten(1)
        if self.training:
            self._iterate(matrix.detach())
        # Clones, since the next pass changes the buffers before this one is differentiated.
        return weight / (self._u.clone() * matrix.mv(self._v.clone())).sum()

    def _iterate(self, matrix: Tensor) -> None:
        self._u.copy_(F.normalize(matrix.mv(self._v), dim=0))
        self._v.copy_(F.normalize(matrix.T.mv(self._u), dim=0))


def spectral_norm(layer: nn.Conv2d | nn.Linear) -> nn.Module:
    return register_parametrization(layer, "weight", _SpectralNorm(layer.weight))


class Discriminator(nn.Module):
    """Strided convolutions under spectral norm, and a projection on the class (Miyato and Koyama, 2018).

    The norm does the work of a gradient penalty, so no second derivatives are needed.
    """

    def __init__(self, shape: Shape, classes: int, width: int) -> None:
        """With no `classes` it is unconditional. The last three maps have 1, 2 and 4 `width`s of channels."""
        super().__init__()
        channels, side, _ = shape
        self.body = nn.Sequential()
        for halvings_left in reversed(range(round(math.log2(side / LAST_SIDE)))):
            wider = max(4 * width >> halvings_left, width)
            self.body.extend([spectral_norm(nn.Conv2d(channels, wider, 4, 2, 1)), nn.LeakyReLU(SLOPE)])
            channels = wider
        self.dense = spectral_norm(nn.Linear(channels * LAST_SIDE**2, channels))
        self.realness = nn.Linear(channels, 1)
        self.variety = nn.Linear(channels, 1, bias=False)
        self.projection = nn.Linear(channels, classes) if classes else None

    def forward(self, images: Tensor, class_ids: Tensor | None, batches: int = 1) -> Tensor:
        """The log-odds that each image is real. `images` holds so many equal `batches`, judged apart."""
        maps = self.body(images.contiguous(memory_format=torch.channels_last))
        features = F.leaky_relu(self.dense(maps.permute(0, 2, 3, 1).flatten(1)), SLOPE)
        logits = self.realness(features).view(batches, -1)
        # A batch's spread gives away a generator that repeats itself (Karras et al., 2018).
        spread = (features.unflatten(0, (batches, -1)).float().var(1, correction=0) + 1e-8).sqrt()
        logits = (logits + self.variety(spread)).flatten()
        if self.projection is not None and class_ids is not None:
            logits = logits + self.projection(features).gather(1, class_ids[:, None])[:, 0]
        return logits.float()
