"""The PyTorch back end: any device, any precision, derivatives of any order.

Dense products with the banded matrices multiply many zeros, yet beat depthwise convolutions severalfold.
"""

import torch
from torch import Tensor
from torch.nn import functional

from stylegan_xl.ops.banded import Terms, matrices
from stylegan_xl.ops.fused import Factors
from stylegan_xl.ops.resampling import Resampling


def filtered_lrelu(x: Tensor, resampling: Resampling, factors: Factors) -> Tensor:
    dtype = x.dtype
    scale, bias, out_scale = (
        None if factor is None else factor.to(dtype)[..., None, None] for factor in factors
    )
    x = x if scale is None else x * scale
    x = x if bias is None else x + bias
    if resampling.is_pointwise:
        x = _activate(x * resampling.gain, resampling)
    else:
        upsampling, downsampling = resampling.plan(_operators, x.shape[2], x.shape[3], dtype, x.device)
        x = _apply(downsampling, _activate(_apply(upsampling, x), resampling))
    return (x if out_scale is None else x * out_scale).to(dtype)


def _activate(x: Tensor, resampling: Resampling) -> Tensor:
    if resampling.slope != 1:
        x = functional.leaky_relu(x, resampling.slope)
    return x if resampling.clamp is None else x.clamp(-resampling.clamp, resampling.clamp)


def _operators(
    resampling: Resampling, height: int, width: int, dtype: torch.dtype, device: torch.device
) -> list[Terms]:
    exact = matrices(resampling, height, width, dtype)
    return [Terms(*(factor.to(dtype).to(device) for factor in terms)) for terms in exact]


def _apply(terms: Terms, x: Tensor) -> Tensor:
    return torch.einsum(
        "tih,ncthj->ncij", terms.vertical, torch.einsum("nchw,tjw->ncthj", x, terms.horizontal)
    )
