"""What a space must offer. It alone knows its tensors' names, rates and sizes."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from fedglad.config.distill import DistillSettings
from fedglad.core.compute import Compute
from fedglad.core.errors import InputError
from fedglad.core.seeds import Seed
from fedglad.data.dataset import Dataset
from fedglad.events import Listener
from fedglad.models.kernel.binding import backend_name
from fedglad.models.network import Shape
from fedglad.training.examples import Normalisation

Latents = dict[str, Tensor]
"""Parameters by name, each with one row for each image."""

PIXEL_COPIES = 64
"""An image's working memory is taken as this many copies of it."""


@dataclass(frozen=True)
class ImageFormat:
    """The images that a space must make."""

    shape: Shape
    normalisation: Normalisation
    clamp: bool
    """Whether to keep them between black and white."""

    @property
    def working_bytes(self) -> float:
        return 4.0 * PIXEL_COPIES * math.prod(self.shape)

    def finish(self, images: Tensor, pull: float = 0.0) -> Tensor:
        """Where parameters are shared among pixels, `pull` keeps them from hiding far beyond the range."""
        if not self.clamp:
            return images
        black, white = (self.normalisation.apply(images.new_full((), level)) for level in (0, 1))
        return _RecoverableClamp.apply(images, black, white, pull)


@dataclass(frozen=True)
class Space(ABC):
    uses_generator: ClassVar[bool] = False
    searches_start: ClassVar[bool] = True
    """False if `encode` always answers, so that --start-steps has no effect."""

    image_format: ImageFormat
    compute: Compute

    @classmethod
    def build(
        cls,
        settings: DistillSettings,
        dataset: Dataset,
        image_format: ImageFormat,
        compute: Compute,
        listener: Listener,
        fetch: bool = True,
    ) -> Self:
        """The space of a run. Unless it may `fetch` its decoder, one of the same shape can stand in."""
        space = cls(image_format, compute)
        space._check(settings)
        return space

    @torch.no_grad()
    def _check(self, settings: DistillSettings) -> None:
        """A new space's usual mistakes would otherwise show only deep in a fit."""
        latents, name = self.example(), f"The space {settings.prior.space}"
        if unrated := sorted(latents.keys() - self.rates(settings).keys()):
            raise InputError(f"{name} starts a tensor {unrated[0]!r} with no rate. Add it to `rates`.")
        if (shape := tuple(self.render(latents).shape)) != (wanted := (1, *self.image_format.shape)):
            raise InputError(f"{name} renders one image as {shape}. Make `render` give {wanted}.")

    @abstractmethod
    def start(self, labels: Tensor, seeds: list[Seed]) -> Latents:
        """Random parameters. Each image's come from its own seed, so chunks of any size agree."""

    @abstractmethod
    def render(self, latents: Latents) -> Tensor:
        """N×C×H×W images in float32, normalised like the data."""

    @abstractmethod
    def rates(self, settings: DistillSettings) -> dict[str, float]:
        """Each tensor's learning rate on an objective."""

    def encode(self, images: Tensor) -> Latents | None:
        """Parameters that render these images, or None if they must be found by Adam, through `encoder`."""
        return None

    def encoder(self) -> tuple[Self, dict[str, float]]:
        """The space in which to search for given images, and each tensor's rate if not as in `rates`."""
        return self, {}

    def precondition(self, gradients: Latents) -> Latents:
        """The gradients that an adaptive optimiser is given."""
        return gradients

    @property
    def decoder(self) -> nn.Module | None:
        """The weights that all images share, if there are any."""
        return None

    def with_decoder(self, weights: dict[str, Tensor] | None, trainable: bool) -> Self:
        """This space over a copy of its decoder, which has the given weights or may learn."""
        return self

    def example(self) -> Latents:
        """One image's parameters."""
        return self.start(torch.zeros(1).long(), [Seed(0)])

    def stored_bytes(self, images: int, learned: bool) -> int:
        """What it takes to keep a set. A decoder counts if it was `learned`, and so exists nowhere else."""
        shared = self.decoder.state_dict().values() if learned and self.decoder else ()
        return images * sum(x.nbytes for x in self.example().values()) + sum(x.nbytes for x in shared)

    def working_bytes(self) -> float:
        """The peak memory of one image's forward and backward pass, a little on the high side."""
        return self.image_format.working_bytes

    def backend(self) -> str:
        """The kind of kernels that compute a run in this space. The first call may compile them."""
        return backend_name(self.compute.device)

    def choices(self) -> dict[str, Any]:
        """The settings that `build` decided, as a run records them."""
        return {}

    @property
    def stands_in(self) -> bool:
        """Whether its decoder is yet to be fetched."""
        return False

    def describe_decoder(self, learned: bool) -> str:
        return "none"

    def check_overlap(self, dataset: Dataset, settings: DistillSettings, listener: Listener) -> None:
        """Warn of a decoder that was trained on this data. A private run refuses it."""

    def keep_decoder(self, path: Path) -> None:
        """Save it, if it was built from the seed and so exists nowhere else."""


def noise(shape: tuple[int, ...], seeds: list[Seed], device: torch.device) -> Tensor:
    return torch.stack([torch.randn(shape, generator=seed.generator()) for seed in seeds]).to(device)


class _RecoverableClamp(torch.autograd.Function):
    """A clamp that passes the gradients which lead back into range, so a clipped pixel is not stuck."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, low: Tensor, high: Tensor, pull: float) -> Tensor:
        clamped, ctx.pull = images.clamp(low, high), pull
        ctx.save_for_backward(images - clamped)
        return clamped

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        (excess,) = ctx.saved_tensors
        if ctx.pull:
            size = gradient.square().mean((1, 2, 3), keepdim=True).sqrt()
            return gradient + ctx.pull * size * excess, None, None, None
        return gradient.masked_fill(gradient * excess < 0, 0), None, None, None
