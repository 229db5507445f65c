"""Sends each call to the back end that serves its device."""

import torch
from torch import Tensor

from stylegan_xl.ops import portable
from stylegan_xl.ops.resampling import Resampling
from stylegan_xl.ops.selection import forced_backend


def backend_name(device: torch.device | str) -> str:
    """The back end that runs on `device`."""
    forced_backend()
    return "torch"


def filtered_lrelu(
    x: Tensor, resampling: Resampling, bias: Tensor | None = None, scale: Tensor | None = None
) -> Tensor:
    """Upsample, activate and downsample x·scale + bias, for x [N, C, H, W], scale [N, C] and bias [C]."""
    return portable.filtered_lrelu(x, resampling, bias, scale)
