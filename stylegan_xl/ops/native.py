"""The native CPU back end: describes each call to filtered_lrelu.cpp."""

import ctypes
import math
from ctypes import byref, c_float, c_int64, c_void_p
from pathlib import Path

import torch
from torch import Tensor

from fedglad_kernels.build import native_library
from stylegan_xl.ops.banded import Terms, separable_taps
from stylegan_xl.ops.fused import Factors
from stylegan_xl.ops.resampling import Resampling

SOURCE = Path(__file__).with_name("filtered_lrelu.cpp")


class _Taps(ctypes.Structure):
    _fields_ = (
        ("values", ctypes.POINTER(c_float)),
        *((name, c_int64) for name in ("terms", "count", "factor", "padding")),
    )


class _Pass(ctypes.Structure):
    _fields_ = (
        ("sizes", c_int64 * 6),
        ("taps", _Taps * 4),
        *((name, c_float) for name in ("slope", "clamp", "safe_input")),
    )


class _Call(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("batch", "channels", "bfloat16", "threads")),
        *((name, c_void_p) for name in ("source", "target", "x", *Factors._fields, "records", "gradients")),
    )


class NativeKernel:
    """Both passes, on channels-last CPU tensors."""

    layout = torch.channels_last

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        library.record_bytes.restype = c_int64

    def forward(
        self, x: Tensor, resampling: Resampling, factors: Factors, record: bool
    ) -> tuple[Tensor, Tensor | None]:
        batch, channels, height, width = x.shape
        plan, _ = resampling.plan(_passes, height, width, x.dtype)
        y = self._empty(x, *resampling.output_size(height, width))
        records = None
        if record:
            size = self._library.record_bytes(byref(plan), c_int64(batch), c_int64(channels))
            records = x.new_empty(size, dtype=torch.uint8)
        self._run("run_forward", plan, x, y, None, *factors, records, None)
        return y, records

    def backward(
        self, grad_y: Tensor, x: Tensor, resampling: Resampling, factors: Factors, records: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        batch, channels, height, width = x.shape
        _, plan = resampling.plan(_passes, height, width, x.dtype)
        grad_x = self._empty(x, height, width)
        grad_factors = x.new_empty((len(factors), batch, channels), dtype=torch.float32)
        self._run("run_backward", plan, grad_y, grad_x, x, *factors, records, grad_factors)
        return grad_x, grad_factors

    def _empty(self, like: Tensor, height: int, width: int) -> Tensor:
        shape = (*like.shape[:2], height, width)
        return torch.empty(shape, dtype=like.dtype, device="cpu", memory_format=self.layout)

    def _run(self, function: str, plan: _Pass, source: Tensor, *others: Tensor | None) -> None:
        addresses = [None if tensor is None else tensor.data_ptr() for tensor in (source, *others)]
        call = _Call(*source.shape[:2], source.dtype == torch.bfloat16, torch.get_num_threads(), *addresses)
        if not getattr(self._library, function)(byref(plan), byref(call)):
            raise MemoryError("The filtered leaky ReLU ran out of memory.")


def load(dtype: torch.dtype) -> NativeKernel | None:
    """The kernel, or None where PyTorch should do the work."""
    library = native_library(SOURCE) if dtype in (torch.float32, torch.bfloat16) else None
    return None if library is None else NativeKernel(library)


def _passes(resampling: Resampling, height: int, width: int, dtype: torch.dtype) -> tuple[_Pass, _Pass]:
    """The forward pass and its transpose."""
    up_taps, down_taps = separable_taps(resampling, dtype)
    left, _, top, _ = resampling.padding
    fine, output = resampling.upsampled_size(height, width), resampling.output_size(height, width)
    clamp = math.inf if resampling.clamp is None else resampling.clamp
    activation = (resampling.slope, clamp, clamp / _largest_gain(up_taps, resampling.up))

    up = [_both_ways(taps, resampling.up, before) for taps, before in zip(up_taps, (top, left), strict=True)]
    down = [_both_ways(taps, resampling.down, 0) for taps in down_taps]
    return (
        _Pass((height, width, *fine, *output), tuple(forward for forward, _ in up + down), *activation),
        _Pass((*output, *fine, height, width), tuple(backward for _, backward in down + up), *activation),
    )


def _both_ways(taps: Tensor, factor: int, padding: int) -> tuple[_Taps, _Taps]:
    """A convolution and its transpose, each as a correlation."""
    terms, count = taps.shape

    def describe(values: Tensor, padding: int) -> _Taps:
        return _Taps((c_float * values.numel())(*values.flatten().tolist()), terms, count, factor, padding)

    return describe(taps.flip(1), padding), describe(taps, count - 1 - padding)


def _largest_gain(taps: Terms, up: int) -> float:
    """A bound, with room for rounding, on how much upsampling can raise the largest magnitude."""
    weights = (taps.vertical.T @ taps.horizontal).abs()
    return 1e-3 + 1.01 * max(float(weights[y::up, x::up].sum()) for y in range(up) for x in range(up))
