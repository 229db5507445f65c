"""Makes a `Network` of a classifier that was written for some other program."""

import contextlib
import math

import torch
from torch import Generator, Tensor, nn

from fedglad.core.errors import InputError
from fedglad.models.names import ModelSpec
from fedglad.models.network import Network, Shape
from fedglad.models.streams import DropFrom, on_device


class Adapted(Network):
    """Takes a module apart at its last linear layer, whose input becomes the embedding."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        *_, (name, last) = (item for item in module.named_modules() if isinstance(item[1], nn.Linear))
        module.set_submodule(name, nn.Identity())
        self.body, self.classifier = module, last

    def embed(self, x: Tensor, *, fused: bool = False, generator: Generator | None = None) -> Tensor:
        if not self.training:
            return self.body(x)
        with DropFrom(generator and on_device(generator, x.device)):
            return self.body(x)


@torch.no_grad()
def build_plugin(architecture: type[nn.Module], spec: ModelSpec, shape: Shape, classes: int) -> Network:
    """A user's module, tried on one image so that a wrong one is refused before any training."""
    with torch.device("cpu"):
        probe = torch.linspace(-1, 1, math.prod(shape)).view(1, *shape)
        try:
            module = architecture(shape, classes, **spec.options).eval()
            logits = module(probe)
        except (TypeError, RuntimeError) as error:
            raise InputError(
                f"The model {spec.name} fails on {'×'.join(map(str, shape))} images: {error}. "
                "It must be built from (shape, classes), and take images of that shape."
            ) from error
        if isinstance(logits, Tensor) and logits.shape == (1, classes):
            # Leaving out the last layer, to apply it afterwards, must change nothing.
            with contextlib.suppress(RuntimeError, ValueError):
                network = module if isinstance(module, Network) else Adapted(module).eval()
                if torch.allclose(network(probe), logits, atol=1e-5):
                    return network.train()
    raise InputError(
        f"The model {spec.name} does not end in a linear layer of {classes} logits. "
        "Make that the last nn.Linear that it declares, and return its output as it is."
    )
