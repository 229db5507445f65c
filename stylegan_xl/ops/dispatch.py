"""Sends each call to the back end that serves its device."""

import torch
from torch import Tensor

from fedglad_kernels.selection import VARIABLE, KernelError, forced_backend
from stylegan_xl.errors import BackendError, ConfigurationError
from stylegan_xl.ops import fused, gpu, native, portable
from stylegan_xl.ops.fused import Kernel, Step
from stylegan_xl.ops.resampling import Resampling

_MAX_CHAINED_CHANNELS = 64
_IDENTITY = Resampling(None, None, 1, 1, (0, 0, 0, 0), gain=1, slope=1, clamp=None)


def backend_name(device: torch.device | str) -> str:
    """The back end that runs on `device`: "native", "triton" or "torch". The first call may compile it."""
    name, kernel = _kernel_for(torch.device(device), torch.float32)
    return name if kernel else "torch"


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
    step = Step(resampling, scale, bias, out_scale)
    _check(x, step)
    _, kernel = _kernel_for(x.device, x.dtype)
    if kernel is None or resampling.is_pointwise:
        return portable.filtered_lrelu(x, step)
    return fused.run(kernel, x, step)


def chained(x: Tensor, styles: Tensor, steps: list[Step]) -> Tensor | None:
    """x·styles through frozen, narrow 1×1 layers in one native call. None for other layers or back ends."""
    if x.dtype == styles.dtype == torch.float32 and all(map(_chains, steps)):
        name, kernel = _kernel_for(x.device, x.dtype)
        if kernel and name == "native":
            return fused.run(kernel, x, Step(_IDENTITY, styles), *steps)
    return None


def _chains(step: Step) -> bool:
    if (weight := step.weight) is None or weight.requires_grad or not weight.is_cpu:
        return False
    return weight.shape[2] == 1 and max(weight.shape) <= _MAX_CHAINED_CHANNELS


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


def _check(x: Tensor, step: Step) -> None:
    """The kernels trust their arguments."""
    if x.ndim != 4 or not x.is_floating_point():
        raise ConfigurationError(f"x must be floating point and N×C×H×W, not {x.dtype} {list(x.shape)}.")
    height, width = x.shape[2:]
    if min(height, width, *step.resampling.output_size(height, width)) < 1:
        raise ConfigurationError(f"A {height}×{width} map is too small for these filters and this padding.")
    for name, factor in zip(("scale", "bias", "out_scale"), step.factors, strict=True):
        shape = x.shape[1:2] if name == "bias" else x.shape[:2]
        if factor is not None and (factor.shape != shape or factor.device != x.device):
            raise ConfigurationError(
                f"{name} must be {list(shape)} on {x.device}, not {list(factor.shape)} on {factor.device}."
            )
