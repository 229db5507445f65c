"""Two small networks without norms, for central and private training."""

import math

import torch
from torch import Generator, Tensor, nn

from fedglad.core.errors import InputError
from fedglad.models.names import ModelSpec
from fedglad.models.network import Network, Shape

_SMALLEST_SIDE = 16
_HIDDEN_LAYERS = 2


class TanhCNN(Network):
    """The Fashion-MNIST network of Tramèr and Boneh (2021). Bounded activations lose less to clipping."""

    def __init__(self, spec: ModelSpec, shape: Shape, classes: int) -> None:
        super().__init__()
        channels, *sides = shape
        if min(sides) < _SMALLEST_SIDE:
            raise InputError(f"{spec.label} needs images of at least {_SMALLEST_SIDE} px. Raise --res.")
        width = spec.channels
        positions = math.prod((side // 2 - 6) // 2 for side in sides)
        self.features = nn.Sequential(
            nn.Conv2d(channels, width, 8, stride=2, padding=2),
            nn.Tanh(),
            nn.MaxPool2d(2, stride=1),
            nn.Conv2d(width, 2 * width, 4, stride=2),
            nn.Tanh(),
            nn.MaxPool2d(2, stride=1),
            nn.Flatten(),
            nn.Linear(2 * width * positions, 2 * width),
            nn.Tanh(),
        )
        self.classifier = nn.Linear(2 * width, classes)

    def embed(self, x: Tensor, *, fused: bool = False, generator: Generator | None = None) -> Tensor:
        for layer in self.features:
            if fused and x.is_cpu and isinstance(layer, nn.MaxPool2d):  # it is vectorised over channels only
                x = x.contiguous(memory_format=torch.channels_last)
            x = layer(x)
        return x


class FeedForward(Network):
    def __init__(self, spec: ModelSpec, shape: Shape, classes: int) -> None:
        super().__init__()
        self.features = nn.Sequential(nn.Flatten())
        for layer in range(spec.depth or _HIDDEN_LAYERS):
            self.features.extend(
                [nn.Linear(spec.channels if layer else math.prod(shape), spec.channels), nn.ReLU()]
            )
        self.classifier = nn.Linear(spec.channels, classes)

    def embed(self, x: Tensor, *, fused: bool = False, generator: Generator | None = None) -> Tensor:
        return self.features(x)
