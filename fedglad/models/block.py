"""The unit that every convolutional architecture is made of, and that is fused as a whole."""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedglad.errors import InputError

Pool = Literal["none", "average", "max"]

_NORM_GROUPS = 4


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

    def forward(self, x: Tensor, fused: bool = False) -> Tensor:
        x = self.norm(self.conv(x))
        if self.relu:
            x = torch.relu(x)
        if self.pool == "none":
            return x
        return F.avg_pool2d(x, 2) if self.pool == "average" else F.max_pool2d(x, 2)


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
