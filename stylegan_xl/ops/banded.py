"""Filters as sums of separable terms and, with their padding and change of rate, as banded matrices."""

from typing import NamedTuple

import torch
from torch import Tensor

from stylegan_xl.ops.resampling import Resampling

# Terms this much smaller than the first vanish in the rounding. Half precision allows more.
_RANK_TOLERANCES = {torch.float64: 1e-15, torch.float32: 2e-6}


class Terms(NamedTuple):
    """A 2-D operator as a sum of separable terms, each with one factor for either axis."""

    vertical: Tensor
    horizontal: Tensor


def separable_taps(resampling: Resampling, dtype: torch.dtype) -> tuple[Terms, Terms]:
    """The up filter, with every gain, and the down filter, for values of `dtype`: float64 [terms, taps]."""
    tolerance = _RANK_TOLERANCES.get(dtype, 2e-4)
    vertical, horizontal = _separate(resampling.up_filter, tolerance)
    up_taps = Terms(vertical * resampling.up * resampling.gain, horizontal * resampling.up)
    return up_taps, _separate(resampling.down_filter, tolerance)


def matrices(resampling: Resampling, height: int, width: int, dtype: torch.dtype) -> tuple[Terms, Terms]:
    """The upsampling, gain included, and the downsampling: float64 [terms, outputs, inputs]."""
    left, _, top, _ = resampling.padding
    fine_height, fine_width = resampling.upsampled_size(height, width)
    out_height, out_width = resampling.output_size(height, width)
    up_taps, down_taps = separable_taps(resampling, dtype)
    upsampling = Terms(
        _band(up_taps.vertical, fine_height, height, resampling.up, 1, top),
        _band(up_taps.horizontal, fine_width, width, resampling.up, 1, left),
    )
    downsampling = Terms(
        _band(down_taps.vertical, out_height, fine_height, 1, resampling.down, 0),
        _band(down_taps.horizontal, out_width, fine_width, 1, resampling.down, 0),
    )
    return upsampling, downsampling


def _separate(taps: Tensor | None, tolerance: float) -> Terms:
    """Radial filters are nearly separable: a few of their twelve singular values matter."""
    taps = torch.ones(1, dtype=torch.float64, device="cpu") if taps is None else taps.double()
    if taps.ndim == 1:
        return Terms(taps[None], taps[None])
    left, values, right = torch.linalg.svd(taps, full_matrices=False)
    rank = max(1, int((values > tolerance * values[0]).sum()))
    roots = values[:rank, None].sqrt()
    return Terms(left.T[:rank] * roots, right[:rank] * roots)


def _band(taps: Tensor, outputs: int, inputs: int, up: int, down: int, before: int) -> Tensor:
    """Insert zeros, pad, convolve and decimate along one axis."""
    last = taps.shape[1] - 1
    output_at = torch.arange(outputs, device="cpu")[:, None] * down + last
    index = output_at - (torch.arange(inputs, device="cpu") * up + before)
    return taps[:, index.clamp(0, last)] * ((index >= 0) & (index <= last))
