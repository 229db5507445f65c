"""What a device can do, and feeding a GPU without waiting for it."""

import functools
from typing import TypeVar

import torch
from torch import Tensor, nn

Movable = TypeVar("Movable", bound=Tensor | nn.Module)


@functools.cache
def has_bfloat16(device: torch.device) -> bool:
    """Whether the device is known to compute in it natively. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return (
        device.type == "cpu"
        and torch.backends.mkldnn.is_available()
        and torch.cpu._is_avx512_bf16_supported()
    )


def send(value: Movable, device: torch.device) -> Movable:
    """`value.to(device)`, queued behind the device's work. A plain copy would wait until that is done."""
    if device.type in ("cpu", "mps"):  # on MPS, a queued copy of a temporary can read freed memory
        return value.to(device)  # type: ignore[return-value]
    if device.type == "cuda" and isinstance(value, Tensor) and value.is_cpu:
        return value.contiguous().pin_memory().to(device, non_blocking=True)  # type: ignore[return-value]
    return value.to(device, non_blocking=True)  # type: ignore[return-value]
