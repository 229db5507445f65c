"""The PyTorch back end: any device, any precision, derivatives of any order.

Dense products with the banded matrices multiply many zeros, yet beat depthwise convolutions severalfold.
"""

import torch
from torch import Tensor
from torch.nn import functional

from stylegan_xl.ops.banded import Terms, matrices
from stylegan_xl.ops.resampling import Resampling


def filtered_lrelu(x: Tensor, resampling: Resampling, bias: Tensor | None, scale: Tensor | None) -> Tensor:
    dtype = x.dtype
    if scale is not None:
        x = x * scale.to(dtype)[:, :, None, None]
    if bias is not None:
        x = x + bias.to(dtype)[:, None, None]
    upsampling, downsampling = resampling.plan(_operators, x.shape[2], x.shape[3], dtype, x.device)
    x = functional.leaky_relu(_apply(upsampling, x), resampling.slope)
    if resampling.clamp is not None:
        x = x.clamp(-resampling.clamp, resampling.clamp)
    return _apply(downsampling, x).to(dtype)


def _operators(
    resampling: Resampling, height: int, width: int, dtype: torch.dtype, device: torch.device
) -> list[Terms]:
    exact = matrices(resampling, height, width, torch.finfo(dtype).eps)
    return [Terms(*(factor.to(dtype).to(device) for factor in terms)) for terms in exact]


def _apply(terms: Terms, x: Tensor) -> Tensor:
    return torch.einsum(
        "tih,ncthj->ncij", terms.vertical, torch.einsum("nchw,tjw->ncthj", x, terms.horizontal)
    )
