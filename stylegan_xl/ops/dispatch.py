"""Sends each call to the back end that serves its device."""

import torch
from torch import Tensor

from fedglad_kernels.selection import VARIABLE, KernelError, forced_backend
from stylegan_xl.errors import BackendError, ConfigurationError
from stylegan_xl.ops import fused, gpu, native, portable
from stylegan_xl.ops.fused import Factors, Kernel
from stylegan_xl.ops.resampling import Resampling


def backend_name(device: torch.device | str) -> str:
    """The back end that runs on `device`: "native", "triton" or "torch". The first call may compile it."""
    name, kernel = _kernel_for(torch.device(device), torch.float32)
    return "torch" if kernel is None else name


def filtered_lrelu(
    x: Tensor,
    resampling: Resampling,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    out_scale: Tensor | None = None,
) -> Tensor:
    """Upsample, activate and downsample x·scale + bias, and multiply the result by `out_scale`.

    x is [N, C, H, W] in any layout, `bias` is [C] and the scales are [N, C]. The result has x's dtype.
    """
    factors = Factors(scale, bias, out_scale)
    _check(x, resampling, factors)
    _, kernel = _kernel_for(x.device, x.dtype)
    if kernel is None or resampling.is_pointwise:
        return portable.filtered_lrelu(x, resampling, factors)
    return fused.filtered_lrelu(kernel, x, resampling, factors)


def _kernel_for(device: torch.device, dtype: torch.dtype) -> tuple[str, Kernel | None]:
    try:
        name = forced_backend() or {"cpu": "native", "cuda": "triton"}.get(device.type, "torch")
        if name != "native":
            return name, gpu.load(device, dtype) if name == "triton" else None
        if device.type != "cpu":
            raise KernelError(f"{VARIABLE}=native runs on the CPU, not on {device}. Unset it.")
        return name, native.load(dtype)
    except KernelError as error:
        raise BackendError(str(error)) from None


def _check(x: Tensor, resampling: Resampling, factors: Factors) -> None:
    """The kernels trust their arguments."""
    if x.ndim != 4 or not x.is_floating_point():
        raise ConfigurationError(f"x must be floating point and N×C×H×W, not {x.dtype} {list(x.shape)}.")
    height, width = x.shape[2:]
    if min(height, width, *resampling.output_size(height, width)) < 1:
        raise ConfigurationError(f"A {height}×{width} map is too small for these filters and this padding.")
    for name, factor in zip(factors._fields, factors, strict=True):
        shape = x.shape[1:2] if name == "bias" else x.shape[:2]
        if factor is not None and (factor.shape != shape or factor.device != x.device):
            raise ConfigurationError(
                f"{name} must be {list(shape)} on {x.device}, not {list(factor.shape)} on {factor.device}."
            )
