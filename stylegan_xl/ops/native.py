"""The native CPU back end: describes each call to filtered_lrelu.cpp."""

import ctypes
import math
from collections.abc import Sequence
from ctypes import byref, c_float, c_int64, c_void_p
from pathlib import Path

import torch
from torch import Tensor

from fedglad_kernels.build import native_library
from stylegan_xl.ops.fused import Step
from stylegan_xl.ops.resampling import Resampling, Terms, separable_taps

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
        ("identity", c_int64),
        *((name, c_float) for name in ("slope", "clamp", "safe_input")),
    )


class _Call(ctypes.Structure):
    _fields_ = (
        ("plan", ctypes.POINTER(_Pass)),
        *((name, c_int64) for name in ("batch", "channels", "bfloat16")),
        *((name, c_void_p) for name in ("x", *Step._fields[1:], "gradients", "records", "source", "target")),
    )


class NativeKernel:
    """Both passes, on channels-last CPU tensors. It keeps each step's x, and a record of its activation."""

    layout = torch.channels_last

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        library.record_bytes.restype = c_int64

    def forward(self, x: Tensor, steps: Sequence[Step]) -> tuple[Tensor, list[Tensor]]:
        calls, kept, size = [], [], (x.shape[2], x.shape[3])
        for step in steps:
            if step.weight is not None:
                x = self._empty(x, step.weight.shape[0], size)
            plan, _ = step.resampling.plan(_passes, *size, x.dtype)
            calls.append(call := _call(plan, x, *step[1:]))
            kept += [x, records := x.new_empty(self._library.record_bytes(byref(call)), dtype=torch.uint8)]
            call.records, size = records.data_ptr(), step.resampling.output_size(*size)
        return self._run(calls, kept[0], self._empty(x, x.shape[1], size)), kept

    def backward(
        self, grad_y: Tensor, steps: Sequence[Step], kept: Sequence[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        calls, sums = [], []
        for step, x, records in zip(steps, kept[::2], kept[1::2], strict=True):
            _, plan = step.resampling.plan(_passes, *x.shape[2:], x.dtype)
            sums.append(x.new_empty((3, *x.shape[:2]), dtype=torch.float32))
            calls.append(_call(plan, x, *step[1:], sums[-1], records))
        return self._run(calls[::-1], grad_y, torch.empty_like(kept[0], memory_format=self.layout)), sums

    def _empty(self, like: Tensor, channels: int, size: tuple[int, int]) -> Tensor:
        shape = (like.shape[0], channels, *size)
        return torch.empty(shape, dtype=like.dtype, device="cpu", memory_format=self.layout)

    def _run(self, calls: list[_Call], source: Tensor, target: Tensor) -> Tensor:
        calls[0].source, calls[-1].target = source.data_ptr(), target.data_ptr()
        if not self._library.run((_Call * len(calls))(*calls), len(calls), torch.get_num_threads()):
            raise MemoryError("The filtered leaky ReLU ran out of memory.")
        return target


def _call(plan: _Pass, x: Tensor, *others: Tensor | None) -> _Call:
    addresses = (None if tensor is None else tensor.data_ptr() for tensor in (x, *others))
    return _Call(ctypes.pointer(plan), *x.shape[:2], x.dtype == torch.bfloat16, *addresses)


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
    identity = resampling.is_pointwise and resampling.gain == 1
    rest = (identity, resampling.slope, clamp, clamp / _largest_gain(up_taps, resampling.up))

    up = [_both_ways(taps, resampling.up, before) for taps, before in zip(up_taps, (top, left), strict=True)]
    down = [_both_ways(taps, resampling.down, 0) for taps in down_taps]
    return (
        _Pass((height, width, *fine, *output), tuple(forward for forward, _ in up + down), *rest),
        _Pass((*output, *fine, height, width), tuple(backward for _, backward in down + up), *rest),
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
