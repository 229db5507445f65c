"""Loads the Triton back end, and trusts it on a device only after it has agreed with PyTorch there."""

import functools
import math
import os

import torch
from torch import Tensor

from fedglad_kernels.selection import load_or_fall_back
from stylegan_xl.errors import BackendError
from stylegan_xl.ops import portable
from stylegan_xl.ops.fused import Kernel, Step
from stylegan_xl.ops.resampling import Resampling

_TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 2e-2}


def load(device: torch.device, dtype: torch.dtype) -> Kernel | None:
    """The kernel, or None where PyTorch should do the work."""

    def checked() -> Kernel:
        outcome = _attempt(device, dtype)
        if isinstance(outcome, str):
            raise BackendError(outcome)
        return outcome

    return load_or_fall_back("triton", checked) if dtype in _TOLERANCES else None


@functools.cache
def _attempt(device: torch.device, dtype: torch.dtype) -> Kernel | str:
    """The kernel, or why it cannot be used."""
    if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        return f"Triton needs a CUDA device, not {device}. Choose one, or another back end."
    try:
        from stylegan_xl.ops.triton_kernel import TritonKernel

        kernel = TritonKernel()
        if _agrees(kernel, device, dtype):
            return kernel
        fault = "its results differ from PyTorch's"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton's compiler and the driver raise errors of many kinds
        fault = f"{type(error).__name__}: {' '.join(str(error).split())[-200:]}"
    return (
        f"Triton failed its check on {device} in {dtype} ({fault}). Install the triton that torch asks for."
    )


@torch.inference_mode(False)
@torch.enable_grad()
def _agrees(kernel: Kernel, device: torch.device, dtype: torch.dtype) -> bool:
    """Compare both passes on a case with two tiles, two terms and an active clamp."""
    random = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=random, device="cpu").to(dtype).double()

    resampling = Resampling(draw(12) / 4, draw(2, 12) / 4, 2, 2, (11, 10, 5, 4), math.sqrt(2), 0.2, 1.0)
    x, *factors = inputs = [draw(*shape).requires_grad_() for shape in ((1, 2, 5, 35), (1, 2), (2,), (1, 2))]
    expected = portable.filtered_lrelu(x, Step(resampling, *factors))
    grad_y = draw(*expected.shape)
    expected_grad_x, *expected_sums = torch.autograd.grad(expected, inputs, grad_y)

    scale, bias, out_scale = (factor.detach().to(device, torch.float32) for factor in factors)
    steps = [Step(resampling, scale, bias, out_scale)]
    y, kept = kernel.forward(x.detach().to(device, dtype), steps)
    grad_x, (sums,) = kernel.backward(grad_y.to(device, dtype), steps, kept)
    # An error of ε moves a share ε of the activations across a kink, and the gradient by √ε.
    tolerance = _TOLERANCES[dtype]
    return (
        _close(y, expected, tolerance)
        and _close(grad_x, expected_grad_x, math.sqrt(tolerance))
        and _close(sums.flatten(), torch.cat([t.flatten() for t in expected_sums]), math.sqrt(tolerance))
    )


def _close(got: Tensor, expected: Tensor, tolerance: float) -> bool:
    return bool((got.cpu() - expected).norm() <= tolerance * expected.norm())
