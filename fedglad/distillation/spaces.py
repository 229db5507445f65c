"""Spaces turn parameters into normalised images."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from fedglad.compute import Compute
from fedglad.models.network import Shape
from fedglad.seeds import Seed
from fedglad.training.examples import Normalisation
from stylegan_xl import Generator

Latents = dict[str, Tensor]
"""Parameters by name, each with one row for each image: "pixels", or "w" with or without "f"."""

AVERAGED_DRAWS = 1000
MAX_START_FEATURE = 10.0


class Space(Protocol):
    @property
    def canvas(self) -> "Canvas": ...

    def start(self, labels: Tensor, seeds: list[Seed]) -> Latents:
        """Random parameters. Each image's come from its own seed, so chunks of any size agree."""

    def render(self, latents: Latents) -> Tensor:
        """N×C×H×W images in float32, normalised like the data."""


@dataclass(frozen=True)
class Canvas:
    """The images that a space must make."""

    shape: Shape
    normalisation: Normalisation
    clamp: bool
    """Whether to keep them between black and white."""

    def finish(self, images: Tensor) -> Tensor:
        if not self.clamp:
            return images
        black, white = (self.normalisation.apply(images.new_full((), level)) for level in (0, 1))
        return _RecoverableClamp.apply(images, black, white)


@dataclass(frozen=True)
class PixelSpace:
    canvas: Canvas
    compute: Compute

    def start(self, labels: Tensor, seeds: list[Seed]) -> Latents:
        return {"pixels": _noise(self.canvas.shape, seeds, self.compute.device)}

    def render(self, latents: Latents) -> Tensor:
        return self.canvas.finish(latents["pixels"])


@dataclass(frozen=True)
class GeneratorSpace:
    """One w for each generator layer and, unless `layer` is -1, the feature map f at that cut (GLaD).

    f is stored as N×H×W×C, the order in which the generator's kernels read it.
    """

    canvas: Canvas
    compute: Compute
    generator: Generator
    layer: int
    class_ids: Tensor | None
    """The generator's class for each label; None if it is unconditional."""
    average_w: bool = False
    random_f: bool = False

    @torch.no_grad()
    def start(self, labels: Tensor, seeds: list[Seed]) -> Latents:
        w = self._start_w(labels, seeds)
        if self.layer < 0:
            return {"w": w}
        f = self.generator.to_f(w, self.layer).float().nan_to_num(0, 5, -5)
        f = f.clamp(-MAX_START_FEATURE, MAX_START_FEATURE)
        if self.random_f:
            deviation, mean = torch.std_mean(f, dim=(1, 2, 3), keepdim=True)
            f = mean + deviation * _noise(f.shape[1:], [seed.at("f") for seed in seeds], f.device)
        return {"w": w, "f": f.permute(0, 2, 3, 1).contiguous()}

    def render(self, latents: Latents) -> Tensor:
        with self.compute.autocast():
            if self.layer < 0:
                output = self.generator.synthesis(latents["w"])
            else:
                output = self.generator.from_f(latents["w"], latents["f"].permute(0, 3, 1, 2), self.layer)
        channels, side, _ = self.canvas.shape
        if output.shape[1] > channels:
            output = output.mean(1, keepdim=True)
        if output.shape[2] != side:
            output = F.interpolate(output, size=side, mode="area" if output.shape[2] > side else "bilinear")
        return self.canvas.finish(self.canvas.normalisation.apply((output + 1) / 2))

    def _start_w(self, labels: Tensor, seeds: list[Seed]) -> Tensor:
        device, z_dim = self.compute.device, self.generator.z_dim
        classes = None if self.class_ids is None else self.class_ids[labels].to(device)
        if not self.average_w:
            return self.generator.mapping(_noise((z_dim,), seeds, device), classes).contiguous()
        draws = _noise((AVERAGED_DRAWS, z_dim), seeds, device)
        ids = [None] * len(draws) if classes is None else classes[:, None].expand(-1, AVERAGED_DRAWS)
        return torch.stack([self.generator.mapping(z, c).mean(0) for z, c in zip(draws, ids, strict=True)])


def _noise(shape: tuple[int, ...], seeds: list[Seed], device: torch.device) -> Tensor:
    return torch.stack([torch.randn(shape, generator=seed.generator()) for seed in seeds]).to(device)


class _RecoverableClamp(torch.autograd.Function):
    """A clamp that passes the gradients which lead back into range, so a clipped pixel is not stuck."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, low: Tensor, high: Tensor) -> Tensor:
        clamped = images.clamp(low, high)
        ctx.save_for_backward(images - clamped)
        return clamped

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (excess,) = ctx.saved_tensors
        return gradient.masked_fill(gradient * excess < 0, 0), None, None
