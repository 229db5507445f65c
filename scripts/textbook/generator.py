"""The generator as its equations read, over our weights: the tests' oracle and the benchmark's baseline.

Zeros are inserted and filtered, and each sample is convolved with weights of its own. Nothing is slowed
on purpose: a separable filter takes two 1-D passes.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from stylegan_xl.generator import Generator
from stylegan_xl.layer import SynthesisLayer, convolve
from stylegan_xl.ops import Resampling


def filtered_lrelu(x: Tensor, resampling: Resampling, bias: Tensor | None = None) -> Tensor:
    up, down = resampling.up, resampling.down
    batch, channels, height, width = x.shape
    if bias is not None:
        x = x + bias[:, None, None]
    x = F.pad(x[:, :, :, None, :, None], (0, up - 1, 0, 0, 0, up - 1))
    x = F.pad(x.reshape(batch, channels, height * up, width * up), resampling.padding)
    x = _convolve(x, resampling.up_filter)
    x = F.leaky_relu(x, resampling.slope) * (resampling.gain * up**2)
    if resampling.clamp is not None:
        x = x.clamp(-resampling.clamp, resampling.clamp)
    return _convolve(x, resampling.down_filter)[:, :, ::down, ::down]


def from_f(generator: Generator, ws: Tensor, f: Tensor, layer: int) -> Tensor:
    x = f.contiguous()
    for position, module in enumerate(generator.synthesis.layers[layer:], start=layer):
        x = _modulated_convolution(module, x, module.affine(ws[:, position + 1]))
        x = filtered_lrelu(x, module.resampling, module.bias)
    return x * generator.architecture.output_scale


def bare_convolutions(generator: Generator, layer: int, batch: int) -> Callable[[], None]:
    """The floor: each convolution after the cut, at its full size, forward and back to its input."""
    random = torch.Generator().manual_seed(0)
    operands = []
    for position, module in enumerate(generator.synthesis.layers[layer:], start=layer):
        x = torch.randn(batch, *generator.f_shape(position), generator=random).to(module.weight)
        x, weight = (t.detach().contiguous(memory_format=torch.channels_last) for t in (x, module.weight))
        operands.append((x.requires_grad_(), weight))

    def run() -> None:
        for x, weight in operands:
            y = convolve(x, weight, weight.shape[-1] - 1)
            torch.autograd.grad(y, x, y.detach())

    return run


def _convolve(x: Tensor, taps: Tensor | None) -> Tensor:
    if taps is None:
        return x
    channels = x.shape[1]
    taps = taps.to(x).flip(*range(taps.ndim))
    for kernel in [taps] if taps.ndim == 2 else [taps[None, :], taps[:, None]]:
        x = F.conv2d(x, kernel.repeat(channels, 1, 1, 1), groups=channels)
    return x


def _modulated_convolution(module: SynthesisLayer, x: Tensor, styles: Tensor) -> Tensor:
    weight: Tensor = module.weight
    if module.spec.is_torgb:
        weights = weight * styles[:, None, :, None, None] / math.sqrt(module.spec.in_channels)
    else:
        weight = weight * weight.square().mean(dim=(1, 2, 3), keepdim=True).rsqrt()
        styles = styles * styles.square().mean().rsqrt()
        weights = weight * styles[:, None, :, None, None]
        weights = weights * (weights.square().sum(dim=(2, 3, 4), keepdim=True) + 1e-8).rsqrt()
    weights = weights * module.magnitude_ema.rsqrt()
    y = F.conv2d(x.flatten(0, 1)[None], weights.flatten(0, 1), padding=module.spec.kernel - 1, groups=len(x))
    return y[0].unflatten(0, (len(x), -1))
