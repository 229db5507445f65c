"""What every architecture offers: an embedding, and a linear classifier on top of it."""

from abc import ABC, abstractmethod

from torch import Generator, Tensor, nn

Shape = tuple[int, int, int]
"""An image's channels, height and width."""


class Network(nn.Module, ABC):
    """An image classifier whose parameters all belong to stock layers, as per-example gradients need.

    `fused=True` computes the same function of the same parameters by the quickest route, which may bypass
    the layers' hooks and supports neither second derivatives nor `torch.func`. `generator` feeds dropout in
    training mode; without one nothing is dropped.
    """

    classifier: nn.Linear

    @abstractmethod
    def embed(self, x: Tensor, *, fused: bool = False, generator: Generator | None = None) -> Tensor:
        """The N×D features that the classifier sees, for N×C×H×W images."""

    def forward(self, x: Tensor, *, fused: bool = False, generator: Generator | None = None) -> Tensor:
        return self.classifier(self.embed(x, fused=fused, generator=generator))


def norm_layers(network: nn.Module) -> list[str]:
    kinds = nn.GroupNorm | nn.BatchNorm2d
    return [name for name, module in network.named_modules() if isinstance(module, kinds)]


def without_norms(network: Network) -> Network:
    """The network itself, with the norms of its convolutions taken out."""
    for name in norm_layers(network):
        network.set_submodule(name, nn.Identity())
    return network
