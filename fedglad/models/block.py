"""The unit that every convolutional architecture is made of, and that is fused as a whole."""

from ctypes import CDLL

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedglad.core.errors import InputError
from fedglad.models.kernel.binding import Algorithm, NativeBlock, NativeConvolution, Pool, load_kernel
from fedglad.models.sparse import sparse_pass

_NORM_GROUPS = 4
_MAX_DIRECT_INPUTS = 3
_MAX_WINOGRAD_FILTERS = 256 * 256  # transformed filters are four times as large, and must stay in cache


class ConvBlock(nn.Module):
    """Convolution with "same" padding, norm, ReLU and 2×2 pooling. The last three are optional."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        norm: str,
        *,
        kernel: int = 3,
        stride: int = 1,
        bias: bool = True,
        relu: bool = True,
        pool: Pool = "none",
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=bias)
        self.norm = _norm_layer(norm, outputs)
        self.relu = relu
        self.pool = pool

    def forward(self, x: Tensor, fused: bool = False, shortcut: Tensor | None = None) -> Tensor:
        """`shortcut` is added before the ReLU."""
        library = load_kernel() if fused and self._suits_kernel(x, shortcut) else None
        if library and not isinstance(self.norm, nn.BatchNorm2d):
            return self._native(library, x, shortcut)
        if library and (algorithm := _choose_algorithm(self.conv)) and not sparse_pass():
            x = NativeConvolution(library, algorithm).forward(x.float(), self.conv.weight, self.conv.bias)
        else:
            x = self.conv(x)
        if fused and x.is_cpu:
            x = x.contiguous(memory_format=torch.channels_last)
        x = self.norm(x)
        if shortcut is not None:
            x = x.add_(shortcut) if fused else x + shortcut
        if self.relu:
            x = F.relu(x, inplace=fused)
        if self.pool == "none":
            return x
        return F.avg_pool2d(x, 2) if self.pool == "average" else F.max_pool2d(x, 2)

    def _suits_kernel(self, x: Tensor, shortcut: Tensor | None) -> bool:
        """Whether the kernel does this job. Wrong input fails the test too, and gets PyTorch's message."""
        conv, norm = self.conv, self.norm
        if not (x.is_cpu and conv.weight.is_cpu and conv.weight.dtype == torch.float32):
            return False
        if x.dtype != torch.float32 and not torch.is_autocast_enabled("cpu"):
            return False
        if x.ndim != 4 or x.shape[1] != conv.in_channels or not len(x) or min(x.shape[2:]) < 2:
            return False
        if shortcut is not None and (self.pool != "none" or conv.stride != (1, 1)):
            return False
        if shortcut is not None and shortcut.shape != (len(x), conv.out_channels, *x.shape[2:]):
            return False
        if isinstance(norm, nn.GroupNorm):
            return norm.affine and norm.num_groups == conv.out_channels
        return isinstance(norm, nn.Identity | nn.BatchNorm2d)  # of which it does the convolution alone

    def _native(self, library: CDLL, x: Tensor, shortcut: Tensor | None) -> Tensor:
        conv, norm = self.conv, self.norm
        algorithm = _choose_algorithm(conv)
        weight: Tensor | None = conv.weight
        # A sparse backward pass comes between the convolution, with its bias, and the rest of the block.
        sparse = sparse_pass()
        sparse = sparse if sparse and sparse.slices(conv.weight) else None
        early, late = (conv.bias, None) if sparse else (None, conv.bias)
        if algorithm is Algorithm.GIVEN:
            x = x.contiguous(memory_format=torch.channels_last)
            x, weight = F.conv2d(x, conv.weight, early, conv.stride, conv.padding), None
        elif sparse:
            x = sparse.convolve(NativeConvolution(library, algorithm), x, conv.weight, early, Tensor.float)
            algorithm, weight = Algorithm.GIVEN, None
        x, shortcut = x.float(), None if shortcut is None else shortcut.float()
        block = NativeBlock(library, algorithm, self.relu, self.pool, getattr(norm, "eps", 0.0))
        if isinstance(norm, nn.GroupNorm):
            return block(x, weight, norm.weight, norm.bias, shortcut, idle_bias=late)
        return block(x, weight, None, late, shortcut, idle_bias=None)


def _choose_algorithm(conv: nn.Conv2d) -> Algorithm:
    if conv.kernel_size not in ((3, 3), (5, 5)) or conv.stride != (1, 1):
        return Algorithm.GIVEN
    if conv.in_channels <= _MAX_DIRECT_INPUTS:
        return Algorithm.DIRECT
    return (
        Algorithm.WINOGRAD
        if conv.in_channels * conv.out_channels <= _MAX_WINOGRAD_FILTERS
        else Algorithm.GIVEN
    )


def _norm_layer(norm: str, channels: int) -> nn.Module:
    if norm == "none":
        return nn.Identity()
    if norm == "batch":
        return nn.BatchNorm2d(channels)
    # Unlike InstanceNorm2d, a group per channel takes the empty batches that Poisson sampling makes.
    groups = {"instance": channels, "layer": 1, "group": _NORM_GROUPS}[norm]
    if channels % groups:
        raise InputError(
            f"Group norm cannot split {channels} channels into {groups} groups. "
            f"Choose a width that is a multiple of {groups}, or another norm."
        )
    return nn.GroupNorm(groups, channels)
