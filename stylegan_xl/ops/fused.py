"""Autograd for the back ends that compute each pass in one kernel."""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from stylegan_xl.errors import BackendError
from stylegan_xl.ops.resampling import Resampling


class Factors(NamedTuple):
    """The per-channel operands of out_scale · op(x · scale + bias)."""

    scale: Tensor | None  # [N, C]
    bias: Tensor | None  # [C]
    out_scale: Tensor | None  # [N, C]


class Kernel(Protocol):
    """Takes maps in its `layout`, and contiguous float32 factors."""

    @property
    def layout(self) -> torch.memory_format: ...

    def forward(
        self, x: Tensor, resampling: Resampling, factors: Factors, record: bool
    ) -> tuple[Tensor, Tensor | None]:
        """The result and, if `record` is set, anything that `backward` needs to know about the activation."""

    def backward(
        self, grad_y: Tensor, x: Tensor, resampling: Resampling, factors: Factors, records: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The gradient of x, and each sample's gradients of the factors as [3, N, C]."""


def filtered_lrelu(kernel: Kernel, x: Tensor, resampling: Resampling, factors: Factors) -> Tensor:
    x = x.contiguous(memory_format=kernel.layout)
    factors = Factors(*(None if factor is None else factor.float().contiguous() for factor in factors))
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, *factors)):
        return _Fused.apply(kernel, resampling, x, *factors)
    return kernel.forward(x, resampling, factors, record=False)[0]


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kernel: Kernel, resampling: Resampling, x: Tensor, *factors: Tensor | None
    ) -> Tensor:
        y, records = kernel.forward(x, resampling, Factors(*factors), record=True)
        ctx.kernel, ctx.resampling = kernel, resampling
        ctx.save_for_backward(x, records, *factors)
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise BackendError(
                "The fused filtered leaky ReLU has no second derivatives. Set STYLEGAN_XL_BACKEND=torch."
            )
        x, records, *factors = ctx.saved_tensors
        grad_y = grad_y.contiguous(memory_format=ctx.kernel.layout)
        grad_x, (scale, bias, out_scale) = ctx.kernel.backward(
            grad_y, x, ctx.resampling, Factors(*factors), records
        )
        *_, needs_scale, needs_bias, needs_out_scale = ctx.needs_input_grad
        return (
            None,
            None,
            grad_x,
            scale if needs_scale else None,
            bias.sum(0) if needs_bias else None,
            out_scale if needs_out_scale else None,
        )
