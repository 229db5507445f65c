"""A StyleGAN-XL generator's latents (`wp`; Cazenavette et al., 2023)."""

import copy
import math
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

import stylegan_xl
from fedglad.config.distill import DistillSettings
from fedglad.config.generators import is_untrained
from fedglad.config.synthesis import GENERATOR_CHOICES
from fedglad.core.compute import Compute
from fedglad.core.devices import send
from fedglad.core.errors import as_input_error
from fedglad.core.seeds import Seed
from fedglad.data.dataset import Dataset
from fedglad.distillation.spaces import generator_source as sources
from fedglad.distillation.spaces import pixels
from fedglad.distillation.spaces.base import ImageFormat, Latents, Space, noise
from fedglad.events import Listener
from stylegan_xl import Generator
from stylegan_xl.errors import StyleGanError
from stylegan_xl.ops import backend_name

AVERAGED_DRAWS = 1000
MAX_START_FEATURE = 10.0
WIDE_F_RATES = {"sgd": 0.5, "adam": 0.5, "novograd": 0.1}
SHARPENING = 5.0
RANGE_PULL = 10.0


@dataclass(frozen=True)
class GeneratorSpace(Space):
    """One w for each generator layer and, unless `layer` is -1, the feature map f at that cut.

    f is stored as N×H×W×C, the order in which the generator's kernels read it.
    """

    uses_generator = True

    generator: Generator
    layer: int
    class_ids: Tensor | None
    """The generator's class for each label; None if it is unconditional."""
    average_w: bool = False
    random_f: bool = False
    source: str = ""
    """The generator's name or path."""
    stands_in: bool = False

    @classmethod
    @as_input_error(StyleGanError)
    def build(
        cls,
        settings: DistillSettings,
        dataset: Dataset,
        image_format: ImageFormat,
        compute: Compute,
        listener: Listener,
        fetch: bool = True,
    ) -> Self:
        prior, source = settings.prior, sources.choose_source(settings, dataset)
        seed = Seed(settings.compute.seed).at("generator")
        stand_in = sources.has_stand_in(source) and not fetch
        generator = sources.load_generator(source, dataset, seed, listener, stand_in).to(compute.device)
        layer = sources.choose_cut(prior.layer, source, generator.architecture)
        ids = sources.class_ids(generator, source, dataset)
        return cls(image_format, compute, generator, layer, ids, prior.avg_w, prior.rand_f, source, stand_in)

    @classmethod
    @as_input_error(StyleGanError)
    def reopen(cls, source: str, layer: int, image_format: ImageFormat) -> Self:
        """That of a stored run, to render its latents on the CPU."""
        generator = stylegan_xl.load(source)
        layer = sources.choose_cut(layer, source, generator.architecture)
        ids = torch.zeros(1).long() if generator.c_dim else None  # only for `example`
        return cls(image_format, Compute(torch.device("cpu")), generator, layer, ids, source=source)

    @torch.no_grad()
    def start(self, labels: Tensor, seeds: list[Seed]) -> Latents:
        w = self._start_w(labels, seeds)
        if self.layer < 0:
            return {"w": w}
        f = self.generator.to_f(w, self.layer).float().nan_to_num(0, 5, -5)
        f = f.clamp(-MAX_START_FEATURE, MAX_START_FEATURE)
        if self.random_f or self._small:  # an untrained generator's first f is the same for every w
            deviation, mean = torch.std_mean(f, dim=(1, 2, 3), keepdim=True)
            f = mean + deviation * noise(f.shape[1:], [seed.at("f") for seed in seeds], f.device)
        return {"w": w, "f": f.permute(0, 2, 3, 1).contiguous()}

    def render(self, latents: Latents) -> Tensor:
        return self.image_format.finish(self._unclamped(latents), RANGE_PULL * self._small)

    def rates(self, settings: DistillSettings) -> dict[str, float]:
        rate = (
            settings.fitting.lr_img
            or (WIDE_F_RATES if self._wide else pixels.RATES)[settings.fitting.latent_optimizer]
        )
        return {"w": rate} if self.layer < 0 else {"f": rate, "w": settings.fitting.lr_w}

    def encoder(self) -> tuple[Self, dict[str, float]]:
        if self._small:
            return replace(self, image_format=replace(self.image_format, clamp=False)), {"f": 0.4, "w": 0.0}
        return self, {"w": 0.15} if self.layer < 0 else {"f": 0.8, "w": 0.05}

    def precondition(self, gradients: Latents) -> Latents:
        return gradients | {"f": sharpened(gradients["f"], SHARPENING)} if self._wide else gradients

    @property
    def decoder(self) -> Generator:
        return self.generator

    def with_decoder(self, weights: dict[str, Tensor] | None, trainable: bool) -> Self:
        if not (weights or trainable):
            return self
        own = copy.deepcopy(self.generator).requires_grad_(trainable)
        if weights:
            own.load_state_dict(weights)
        return replace(self, generator=own)

    def working_bytes(self) -> float:
        layers = self.generator.architecture.layers[max(self.layer - 1, 0) :]
        maps = [4 * spec.out_channels * max(spec.in_size, spec.out_size) ** 2 for spec in layers]
        per_map = 10 if self.backend() == "torch" else 2  # plain PyTorch keeps the upsampled maps
        return per_map * (sum(maps) + 2 * max(maps))

    def backend(self) -> str:
        return backend_name(self.compute.device)

    def choices(self) -> dict[str, Any]:
        """--generator takes the place of whichever setting chose it."""
        others = {name: DistillSettings.fields()[name].default for name in GENERATOR_CHOICES}
        return others | {"generator": self.source, "layer": self.layer}

    def describe_decoder(self, learned: bool) -> str:
        origin = "random weights" if is_untrained(self.source) else "trained"
        cut = "w only" if self.layer < 0 else f"cut at layer {self.layer}"
        return f"{self.source} ({origin}{', learned with the set' * learned}), {cut}"

    def check_overlap(self, dataset: Dataset, settings: DistillSettings, listener: Listener) -> None:
        sources.check_overlap(self.generator.provenance, dataset, settings, listener)

    def keep_decoder(self, path: Path) -> None:
        if is_untrained(self.source) and not path.exists():
            self.save_decoder(path)

    def save_decoder(self, path: Path) -> None:
        stylegan_xl.save(self.generator, path)

    def exported(self, latents: Latents) -> tuple[Latents, str]:
        """The latents as the generator `G` takes them, and the call that renders them."""
        if self.layer < 0:
            return latents, "G.synthesis(w)"
        return latents | {"f": latents["f"].permute(0, 3, 1, 2)}, f"G.from_f(w, f, {self.layer})"

    @property
    def _wide(self) -> bool:
        """Whether f has more values than the generator's image, as it has before alias-free layers."""
        size = self.generator.img_channels * self.generator.img_resolution**2
        return self.layer >= 0 and math.prod(self.generator.f_shape(self.layer)) > size

    @property
    def _small(self) -> bool:
        return self.layer >= 0 and not self._wide

    @cached_property
    def _linear_map(self) -> Tensor | None:
        """The matrix from a pixel of f to 2×2 of the image, if the generator is no more, as `lean` starts."""
        generator = self.generator
        if not self._small or any(weight.requires_grad for weight in generator.parameters()):
            return None
        depth, side, _ = generator.f_shape(self.layer)
        if 2 * side != generator.img_resolution:
            return None
        start = self.start(torch.zeros(depth).long(), [Seed(k) for k in range(depth)])
        w, f = start["w"], start["f"]
        units = torch.eye(depth, device=f.device)[:, :, None, None].expand(-1, -1, side, side)
        matrix = generator.from_f(w, units, self.layer)[:, :, :2, :2].flatten(1)
        images = generator.from_f(w, f.permute(0, 3, 1, 2), self.layer)
        return matrix if (_unfolded(f, matrix) - images).norm() < 1e-5 * images.norm() else None

    def _unclamped(self, latents: Latents) -> Tensor:
        if self._linear_map is not None:
            return self._formatted(_unfolded(latents["f"], self._linear_map))
        with self.compute.autocast():
            if self.layer < 0:
                output = self.generator.synthesis(latents["w"])
            else:
                output = self.generator.from_f(latents["w"], latents["f"].permute(0, 3, 1, 2), self.layer)
        return self._formatted(output)

    def _formatted(self, output: Tensor) -> Tensor:
        channels, side, _ = self.image_format.shape
        if output.shape[1] > channels:
            output = output.mean(1, keepdim=True)
        if output.shape[2] != side:
            output = F.interpolate(output, size=side, mode="area" if output.shape[2] > side else "bilinear")
        return self.image_format.normalisation.apply((output + 1) / 2)

    def _start_w(self, labels: Tensor, seeds: list[Seed]) -> Tensor:
        device, z_dim = self.compute.device, self.generator.z_dim
        classes = None if self.class_ids is None else self.class_ids[labels].to(device)
        if not self.average_w:
            return self.generator.mapping(noise((z_dim,), seeds, device), classes).contiguous()
        draws = noise((AVERAGED_DRAWS, z_dim), seeds, device)
        ids = [None] * len(draws) if classes is None else classes[:, None].expand(-1, AVERAGED_DRAWS)
        return torch.stack([self.generator.mapping(z, c).mean(0) for z, c in zip(draws, ids, strict=True)])


def _unfolded(f: Tensor, matrix: Tensor) -> Tensor:
    return F.pixel_shuffle(matrix.T.matmul(f.flatten(1, 2).mT).unflatten(2, f.shape[1:3]), 2)


def sharpened(gradient: Tensor, strength: float) -> Tensor:
    """An N×H×W×C gradient with its finest detail raised (1 + strength)² times along each axis.

    Alias-free layers are low-pass filters, so fine detail reaches f weakened and is slow to fit. This filter
    is positive definite: it changes the way to a minimum, and not the minimum.
    """
    side, channels = -strength / 4, gradient.shape[3]
    taps = send(torch.tensor([side, 1 - 2 * side, side]), gradient.device)
    kernel, maps = torch.outer(taps, taps).repeat(channels, 1, 1, 1), gradient.permute(0, 3, 1, 2)
    for _ in range(2):
        maps = F.conv2d(maps, kernel, padding=1, groups=channels)
    return maps.permute(0, 2, 3, 1)
