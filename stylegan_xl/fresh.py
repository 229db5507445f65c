"""Generators with random weights."""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from stylegan_xl import subpixel
from stylegan_xl.catalogue import LAYOUTS
from stylegan_xl.dense import Dense
from stylegan_xl.description import Architecture, require
from stylegan_xl.fourier import FourierInput
from stylegan_xl.generator import Generator
from stylegan_xl.layer import SynthesisLayer
from stylegan_xl.provenance import Provenance
from stylegan_xl.schedule import architecture
from stylegan_xl.statistics import input_magnitudes

# Magnitudes drift with depth and seed in a narrow generator. Wider ones, as all published layouts are,
# start as the published code starts them, so that published learning rates apply.
MAX_CALIBRATED_CHANNELS = 256


def create(name: str, *, seed: int = 0, **overrides: Any) -> Generator:
    """An untrained generator of a named layout, whose weights depend on `seed` alone."""
    require(0 <= seed < 2**64, f"The seed must be from 0 to 2**64 - 1, not {seed}.")
    random = torch.Generator().manual_seed(seed)
    generator = initialised(architecture(name, **overrides), random)
    if LAYOUTS[name.lower()].get("subpixel"):
        _make_linear(generator)
    elif generator.architecture.fourier.channels <= MAX_CALIBRATED_CHANNELS:
        calibrate(generator, random, generator.synthesis.layers)
    generator.provenance = Provenance()
    return generator


def initialised(architecture: Architecture, random: torch.Generator) -> Generator:
    return Generator(architecture).apply(lambda module: _initialise(module, random))


def _initialise(module: nn.Module, random: torch.Generator) -> None:
    """Set a module's weights as training starts from them. Its children have been set already."""
    if isinstance(module, Dense):
        module.weight.normal_(
            std=1 / (module.spec.weight_gain * math.sqrt(module.spec.inputs)), generator=random
        )
    elif isinstance(module, nn.Embedding | SynthesisLayer | FourierInput):
        module.weight.normal_(generator=random)
    if isinstance(module, SynthesisLayer):
        module.affine.bias.fill_(1)
    elif isinstance(module, FourierInput):
        _initialise_waves(module, random)


def _initialise_waves(waves: FourierInput, random: torch.Generator) -> None:
    """Frequencies uniform in the band's disc, neither rotated nor shifted by w."""
    area, turn, phase = torch.rand(3, waves.spec.channels, generator=random)
    waves.freqs.copy_(torch.view_as_real(torch.polar(waves.spec.bandwidth * area.sqrt(), math.tau * turn)))
    waves.phases.copy_(phase - 0.5)
    waves.affine.weight.zero_()
    waves.affine.bias[0] = 1


def _make_linear(generator: Generator) -> None:
    """Have a subpixel generator decode f as an inverse Haar transform, until it learns something better.

    lrelu(x) − lrelu(−x) is linear, so each colour takes a pair of channels. The others start unread.
    """
    spread, unfold, to_rgb = generator.synthesis.layers
    colours = generator.img_channels
    for layer in (spread, unfold, to_rgb):
        layer.affine.weight.zero_()
    spread.weight.copy_(torch.eye(len(spread.weight))[:, :, None, None])

    flat, step = torch.tensor([1.0, 1.0, 0.0]), torch.tensor([1.0, -1.0, 0.0])
    filters = torch.zeros(colours, *unfold.weight.shape[1:])
    filters[range(colours), range(colours)] = torch.outer(flat, flat)
    filters[0, colours:] = subpixel.DETAIL * torch.stack([torch.outer(flat, step), torch.outer(step, flat)])
    unfold.weight[: 2 * colours] = torch.cat([filters, -filters])

    axes = torch.tensor([[1.0, 1.0, 1.0], [1.0, 0.0, -1.0], [0.5, -1.0, 0.5]])[:colours, :colours]
    activation = unfold.spec.activation  # demodulation divides by a filter's norm, and upsampling gains 4
    gains = 4 * activation.gain * (1 + activation.slope) / filters.flatten(1).norm(dim=1)
    mixing = axes.T / gains * math.sqrt(len(unfold.weight)) / generator.architecture.output_scale
    to_rgb.weight.zero_()[:, : 2 * colours, 0, 0] = torch.cat([mixing, -mixing], dim=1)


@torch.autocast("cpu", enabled=False)
def calibrate(generator: Generator, random: torch.Generator, layers: Collection[SynthesisLayer]) -> None:
    """Set these layers' `magnitude_ema` to the mean square of their input, as training would."""
    count = max(512 // generator.img_resolution, 2)
    z = torch.randn(count, generator.z_dim, generator=random)
    ws = generator.mapping(z, torch.arange(count) % generator.c_dim if generator.c_dim else None)
    for layer, magnitude in input_magnitudes(generator, ws):
        if layer in layers:
            # The nearest power of two, so that machines and back ends that round differently agree.
            layer.magnitude_ema.fill_(2.0 ** round(math.log2(magnitude)))
