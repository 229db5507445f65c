"""The networks under which real and synthetic images are compared."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fedglad.models.network import Network
from fedglad.seeds import Seed

MAX_PERTURBATION = 5.0


@dataclass(frozen=True)
class MatchingNetworks:
    build: Callable[[Seed], Network]
    reference: Network | None
    """A trained model. Until there is one, every network is fresh."""
    kind: str
    blend: tuple[float, float]

    @torch.no_grad()
    def draw(self, seed: Seed, position: float) -> Network:
        """A frozen network. `position`, from 0 to 1, places a blend within its range."""
        network = self.build(seed).eval().requires_grad_(False)
        if self.reference is None or self.kind == "fresh":
            return network
        fresh: list[Tensor] = list(network.parameters())
        trained: list[Tensor] = list(self.reference.parameters())
        if self.kind == "blend":
            low, high = self.blend
            for own, other in zip(fresh, trained, strict=True):
                own.lerp_(other, low + (high - low) * position)
        else:
            if self.kind == "perturbed":
                noise = seed.at("noise").generator()
                for own in fresh:
                    own.copy_(torch.randn(own.shape, generator=noise))
            norm = torch.stack([own.norm() for own in fresh]).norm()
            for own, other in zip(fresh, trained, strict=True):
                own.mul_((MAX_PERTURBATION / norm).clamp(max=1)).add_(other)
        for own, other in zip(network.buffers(), self.reference.buffers(), strict=True):
            own.copy_(other)
        return network
