"""Calls the native block, as one differentiable operation."""

import ctypes
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from fedglad_kernels.build import native_library

Pool = Literal["none", "average", "max"]

_SOURCE = Path(__file__).with_name("block.cpp")
_MAX_LANES = 16
_SIZES = ("algorithm", "pool", "relu", "images", "height", "width", "inputs", "outputs", "kernel", "threads")
_OPERANDS = ("x", "weight", "scale", "shift", "shortcut")
_POINTERS = (*_OPERANDS, "maps", "moments", "y", "dy", *(f"d{name}" for name in _OPERANDS))


class Algorithm(IntEnum):
    """How the block convolves. Both native ways need a 3×3 or 5×5 kernel and stride 1."""

    GIVEN = 0
    """Not at all: x is the convolution's result."""
    DIRECT = 1
    WINOGRAD = 2

    @property
    def layout(self) -> torch.memory_format:
        """That of x."""
        return torch.contiguous_format if self is Algorithm.DIRECT else torch.channels_last


class _Call(ctypes.Structure):
    """Mirrors Call in layout.h."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in (*_SIZES, "per_image")),
        ("epsilon", ctypes.c_double),
        *((name, ctypes.c_void_p) for name in _POINTERS),
    )


def load_kernel() -> ctypes.CDLL | None:
    return native_library(_SOURCE)


def backend_name(device: torch.device) -> str:
    """What computes the blocks on `device`. The first call may compile the kernel."""
    return "native" if device.type == "cpu" and load_kernel() else "torch"


@dataclass(frozen=True)
class NativeBlock:
    library: ctypes.CDLL
    algorithm: Algorithm
    relu: bool
    pool: Pool
    epsilon: float

    def __call__(
        self,
        x: Tensor,
        weight: Tensor | None,
        scale: Tensor | None,
        shift: Tensor | None,
        shortcut: Tensor | None,
        idle_bias: Tensor | None,
    ) -> Tensor:
        """pool(relu(norm(conv(x)) * scale + shift + shortcut)), with instance norm only if there is a scale.

        The kernel checks nothing: tensors must be float32, on the CPU, not empty and of matching sizes.
        `idle_bias` is a convolution's bias that the norm cancels. It only receives its gradient, zero.
        """
        x = x.contiguous(memory_format=self.algorithm.layout)
        weight, scale, shift = (
            None if part is None else part.contiguous() for part in (weight, scale, shift)
        )
        if shortcut is not None:
            shortcut = shortcut.contiguous(memory_format=torch.channels_last)
        return _Differentiable.apply(
            x, weight, scale, shift, shortcut, idle_bias, self, torch.is_grad_enabled()
        )

    def run(self, x: Tensor, weight: Tensor | None, per_image: bool, **tensors: Tensor | None) -> None:
        images, inputs, height, width = x.shape
        outputs, kernel = (inputs, 0) if weight is None else (weight.shape[0], weight.shape[2])
        tensors |= {"x": x, "weight": weight}
        call = _Call(
            *(self.algorithm, get_args(Pool).index(self.pool), self.relu),
            *(
                images,
                height,
                width,
                inputs,
                outputs,
                kernel,
                torch.get_num_threads(),
                per_image,
                self.epsilon,
            ),
            **{name: tensor.data_ptr() for name, tensor in tensors.items() if tensor is not None},
        )
        if self.library.conv_block(ctypes.byref(call)):
            raise MemoryError(f"A convolution of {inputs}×{height}×{width} images ran out of memory.")


class NativeConvolution:
    """The block's convolution alone. Its backward pass can be called apart, with fewer filters."""

    transposed, groups = False, 1

    def __init__(self, library: ctypes.CDLL, algorithm: Algorithm) -> None:
        self._block = NativeBlock(library, algorithm, relu=False, pool="none", epsilon=0.0)

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._block(x, weight, None, bias, None, None)

    def backward(
        self, grad: Tensor, x: Tensor, weight: Tensor, for_input: bool, for_weight: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        x, weight = x.contiguous(memory_format=self._block.algorithm.layout), weight.contiguous()
        dx = torch.empty_like(x) if for_input else None
        dweight = torch.empty_like(weight) if for_weight else None
        padded = _padded(len(weight))
        moments, maps = x.new_zeros(len(x), padded, 2), None
        if self._block.algorithm is Algorithm.WINOGRAD:  # with no norm or ReLU, any forward results will do
            maps = x.new_zeros(len(x), padded, *x.shape[2:])
        dy = grad.contiguous(memory_format=torch.channels_last)
        self._block.run(x, weight, False, dx=dx, dweight=dweight, maps=maps, moments=moments, dy=dy)
        return dx, dweight


def _padded(channels: int) -> int:
    return channels + -channels % _MAX_LANES


def keep_images_apart(y: Tensor) -> dict[str, Tensor] | None:
    """Make the block that gave `y` keep each image's gradients apart. None if no native block gave it.

    Its backward pass will then put those of its "weight", "scale" and "shift" here, and give autograd none.
    """
    context: Any = y.grad_fn
    if not isinstance(getattr(context, "block", None), NativeBlock):
        return None
    context.per_image = {}
    return context.per_image


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *operands, idle_bias, block, grad_enabled = arguments
        x, weight = operands[:2]
        images, inputs, height, width = x.shape
        outputs = inputs if weight is None else weight.shape[0]
        padded = _padded(outputs)
        shrink = 1 if block.pool == "none" else 2

        size = (images, outputs, height // shrink, width // shrink)
        y = torch.empty(size, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)
        moments = x.new_empty(images, padded, 2)
        maps = None  # backward recomputes the cheap kinds
        if block.algorithm is Algorithm.WINOGRAD and grad_enabled and any(ctx.needs_input_grad):
            maps = x.new_empty(images, padded, height, width)
        block.run(
            **dict(zip(_OPERANDS, operands, strict=True)), per_image=False, maps=maps, moments=moments, y=y
        )
        ctx.block, ctx.per_image = block, None
        ctx.save_for_backward(*operands, idle_bias, maps, moments)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("A fused block has no second derivative. Call the network with fused=False.")
        *operands, idle_bias, maps, moments = ctx.saved_tensors
        tensors = dict(zip(_OPERANDS, operands, strict=True))
        gradients = {
            f"d{name}": torch.empty_like(tensors[name]) if needed else None
            for name, needed in zip(_OPERANDS, ctx.needs_input_grad, strict=False)
        }
        dy = dy.contiguous(memory_format=torch.channels_last)
        apart = ctx.per_image is not None
        each = {
            f"d{name}": dy.new_empty(len(dy), *tensors[name].shape)
            for name in ("weight", "scale", "shift")
            if apart and tensors[name] is not None
        }
        ctx.block.run(**tensors, **gradients | each, per_image=apart, maps=maps, moments=moments, dy=dy)
        if apart:
            ctx.per_image.update({name[1:]: values for name, values in each.items()})
            gradients |= dict.fromkeys(each)
        didle_bias = torch.zeros_like(idle_bias) if ctx.needs_input_grad[len(_OPERANDS)] else None
        return *gradients.values(), didle_bias, None, None
