"""Autograd for the back ends that compute each pass in one kernel."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from stylegan_xl.errors import BackendError
from stylegan_xl.ops.resampling import Resampling


class Step(NamedTuple):
    """out_scale · resampling(x · scale + bias). In a chain, x is first convolved with a frozen `weight`."""

    resampling: Resampling
    scale: Tensor | None = None  # [N, C]
    bias: Tensor | None = None  # [C]
    out_scale: Tensor | None = None  # [N, C]
    weight: Tensor | None = None

    @property
    def factors(self) -> tuple[Tensor | None, ...]:
        return self.scale, self.bias, self.out_scale


class Kernel(Protocol):
    """Takes maps in its `layout`, and steps whose tensors are contiguous float32."""

    layout: torch.memory_format

    def forward(self, x: Tensor, steps: Sequence[Step]) -> tuple[Tensor, list[Tensor]]:
        """The result, and what to keep for `backward`."""

    def backward(
        self, grad_y: Tensor, steps: Sequence[Step], kept: Sequence[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        """The gradient of x and, for each step, each sample's gradients of its factors as [3, N, C]."""


def run(kernel: Kernel, x: Tensor, *steps: Step) -> Tensor:
    tensors = (None if t is None else t.float().contiguous() for step in steps for t in step[1:])
    resamplings = [step.resampling for step in steps]
    return _Fused.apply(kernel, resamplings, x.contiguous(memory_format=kernel.layout), *tensors)


def _steps(resamplings: list[Resampling], tensors: Sequence[Tensor | None]) -> list[Step]:
    return [Step(resampling, *tensors[4 * i : 4 * i + 4]) for i, resampling in enumerate(resamplings)]


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Kernel, resamplings: list[Resampling], x: Tensor, *tensors: Any) -> Tensor:
        y, kept = kernel.forward(x, _steps(resamplings, tensors))
        ctx.kernel, ctx.resamplings = kernel, resamplings
        ctx.save_for_backward(*tensors, *kept)
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise BackendError(
                "The fused filtered leaky ReLU has no second derivatives. Set STYLEGAN_XL_BACKEND=torch."
            )
        saved, needed = ctx.saved_tensors, ctx.needs_input_grad[3:]
        grad_y = grad_y.contiguous(memory_format=ctx.kernel.layout)
        grad_x, sums = ctx.kernel.backward(grad_y, _steps(ctx.resamplings, saved), saved[len(needed) :])
        grads = [
            grad for factors in sums for grad in (*factors, None)
        ]  # autograd sums a bias's over the batch
        return None, None, grad_x, *(grad if need else None for grad, need in zip(grads, needed, strict=True))
