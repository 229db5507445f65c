"""Networks that are drawn anew each time: at random, or around the reference once there is one."""

import torch
from torch import Tensor

from fedglad.core.seeds import Seed
from fedglad.distillation.features.base import Features
from fedglad.models.network import Network

MAX_PERTURBATION = 5.0


class Fresh(Features):
    def draw(self, seed: Seed, position: float) -> Network:
        return self.build(seed).eval().requires_grad_(False)


class Blended(Fresh):
    """γ·reference + (1 − γ)·new (DANCE; Zhang et al., 2024)."""

    @torch.no_grad()
    def draw(self, seed: Seed, position: float) -> Network:
        network = super().draw(seed, position)
        if self.reference is not None:
            self.mix(list(network.parameters()), list(self.reference.parameters()), seed, position)
            for own, other in zip(network.buffers(), self.reference.buffers(), strict=True):
                own.copy_(other)
        return network

    def mix(self, fresh: list[Tensor], trained: list[Tensor], seed: Seed, position: float) -> None:
        low, high = self.settings.fitting.blend
        for own, other in zip(fresh, trained, strict=True):
            own.lerp_(other, low + (high - low) * position)


class Shifted(Blended):
    """The reference plus a new network's weights, which are scaled down if they are long."""

    def mix(self, fresh: list[Tensor], trained: list[Tensor], seed: Seed, position: float) -> None:
        norm = torch.stack([own.norm() for own in fresh]).norm()
        for own, other in zip(fresh, trained, strict=True):
            own.mul_((MAX_PERTURBATION / norm).clamp(max=1)).add_(other)


class Perturbed(Shifted):
    """The same with Gaussian noise (FedDM; Xiong et al., 2023)."""

    def mix(self, fresh: list[Tensor], trained: list[Tensor], seed: Seed, position: float) -> None:
        noise = seed.at("noise").generator()
        for own in fresh:
            own.copy_(torch.randn(own.shape, generator=noise))
        super().mix(fresh, trained, seed, position)
