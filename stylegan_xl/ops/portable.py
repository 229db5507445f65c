"""The PyTorch back end: any device, any precision, derivatives of any order.

Dense products with the banded matrices multiply many zeros, yet beat depthwise convolutions severalfold.
"""

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from stylegan_xl.ops.fused import Step
from stylegan_xl.ops.resampling import Resampling, Terms, separable_taps

_PIECE_ELEMENTS = 1 << 19  # on the fine grid
_PIECE_CHANNELS = 16  # narrower products are slow


def filtered_lrelu(x: Tensor, step: Step) -> Tensor:
    dtype, resampling = x.dtype, step.resampling
    scale, bias, out_scale = (
        None if factor is None else factor.to(dtype)[..., None, None] for factor in step.factors
    )
    x = x if scale is None else x * scale
    x = x if bias is None else x + bias
    if resampling.is_pointwise:
        x = _activate(x * resampling.gain, resampling)
    else:
        x = _resample(x.permute(0, 2, 3, 1), resampling).permute(0, 3, 1, 2)
    return (x if out_scale is None else x * out_scale).to(dtype)


def _activate(x: Tensor, resampling: Resampling) -> Tensor:
    """Overwrites x, so that only one map of this size is kept for the backward pass."""
    x = functional.leaky_relu_(x, resampling.slope)
    return x if resampling.clamp is None else functional.hardtanh(x, -resampling.clamp, resampling.clamp)


def _resample(x: Tensor, resampling: Resampling) -> Tensor:
    """[N, H, W, C] to [N, H′, W′, C]. On a CPU, small pieces stay in the cache and reuse freed memory."""
    batch, height, width, channels = x.shape
    planes = max(_PIECE_ELEMENTS // math.prod(resampling.upsampled_size(height, width)), _PIECE_CHANNELS)
    if x.is_cpu and batch * channels > planes:
        dim, size = (0, max(planes // channels, 1)) if batch > 1 else (3, planes - planes % _PIECE_CHANNELS)
        return torch.cat([_resample(piece, resampling) for piece in x.split(size, dim)], dim)
    up, down = resampling.plan(_operators, height, width, x.dtype, x.device)
    fine = _activate(_apply(up, x), resampling).unflatten(0, (batch, len(up.vertical)))
    return _apply(down, fine).unflatten(0, (batch, len(down.vertical)))


def _operators(
    resampling: Resampling, height: int, width: int, dtype: torch.dtype, device: torch.device
) -> list[Terms]:
    """Matrices [outputs, terms, inputs], so that one product spreads the terms and the next sums them."""
    left, _, top, _ = resampling.padding
    fine, output = resampling.upsampled_size(height, width), resampling.output_size(height, width)
    up_taps, down_taps = separable_taps(resampling, dtype)
    up = map(partial(_band, resampling.up, 1), up_taps, fine, (height, width), (top, left))
    down = map(partial(_band, 1, resampling.down), down_taps, output, fine, (0, 0))
    return [
        Terms(*(band.transpose(0, 1).contiguous().to(dtype).to(device) for band in axes))
        for axes in (up, down)
    ]


def _band(up: int, down: int, taps: Tensor, outputs: int, inputs: int, before: int) -> Tensor:
    """Insert zeros, pad, convolve and decimate along one axis."""
    last = taps.shape[1] - 1
    output_at = torch.arange(outputs, device="cpu")[:, None] * down + last
    index = output_at - (torch.arange(inputs, device="cpu") * up + before)
    return taps[:, index.clamp(0, last)] * ((index >= 0) & (index <= last))


def _apply(operator: Terms, x: Tensor) -> Tensor:
    """[N, H, W, C] to [N·H′, W′, C], with no transposition. Not a view, which is slow to overwrite."""
    batch, _, width, channels = x.shape
    rows, terms, _ = operator.vertical.shape
    x = torch.bmm(operator.vertical.flatten(0, 1).expand(batch, -1, -1), x.flatten(2))
    x = x.view(batch * rows, terms * width, channels)
    return torch.bmm(operator.horizontal.flatten(1).expand(len(x), -1, -1), x)
