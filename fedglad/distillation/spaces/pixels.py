"""Images that are their own parameters (`p`)."""

from torch import Tensor

from fedglad.config.distill import DistillSettings
from fedglad.core.seeds import Seed
from fedglad.distillation.spaces.base import Latents, Space, noise

RATES = {"sgd": 0.2, "adam": 0.2, "novograd": 0.012}


class PixelSpace(Space):
    searches_start = False

    def start(self, labels: Tensor, seeds: list[Seed]) -> Latents:
        return {"pixels": noise(self.image_format.shape, seeds, self.compute.device)}

    def render(self, latents: Latents) -> Tensor:
        return self.image_format.finish(latents["pixels"])

    def rates(self, settings: DistillSettings) -> dict[str, float]:
        return {"pixels": settings.fitting.lr_img or RATES[settings.fitting.latent_optimizer]}

    def encode(self, images: Tensor) -> Latents:
        return {"pixels": images}
