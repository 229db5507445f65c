"""Residual networks of basic blocks (He et al., 2016)."""

from functools import partial

from torch import Generator, Tensor, nn
from torch.nn import functional as F

from fedglad.core.errors import InputError
from fedglad.models.block import ConvBlock
from fedglad.models.names import ModelSpec
from fedglad.models.network import Network, Shape


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, norm: str) -> None:
        super().__init__()
        stride = 1 if inputs == outputs else 2
        self.first = ConvBlock(inputs, outputs, norm, stride=stride, bias=False)
        self.second = ConvBlock(outputs, outputs, norm, bias=False)
        self.projection = None
        if stride > 1:
            self.projection = ConvBlock(inputs, outputs, norm, kernel=1, bias=False, relu=False)

    def forward(self, x: Tensor, fused: bool) -> Tensor:
        shortcut = x
        if self.projection is not None:
            # The stride is taken apart: oneDNN can crash on a strided 1×1 of few channels, last in memory.
            shortcut = self.projection(F.avg_pool2d(x, 1, stride=2), fused)
        return self.second(self.first(x, fused), fused, shortcut)


class ResNet(Network):
    def __init__(
        self, spec: ModelSpec, shape: Shape, classes: int, *, stages: tuple[int, ...], large_stem: bool
    ) -> None:
        super().__init__()
        shrink = 2 ** (len(stages) - 1) * (4 if large_stem else spec.stride)
        if spec.norm == "instance" and max(shape[1:]) <= shrink:
            raise InputError(
                f"{spec.label} shrinks {shape[1]}×{shape[2]} images to one pixel, which instance norm "
                f"erases. Choose a resolution above {shrink} px, another norm or another model."
            )
        channels = spec.channels
        kernel, stride = (7, 2) if large_stem else (3, 1)
        self.large_stem, self.stride = large_stem, spec.stride
        self.stem = ConvBlock(shape[0], channels, spec.norm, kernel=kernel, stride=stride, bias=False)
        self.blocks = nn.ModuleList()
        for stage, blocks in enumerate(stages):
            for _ in range(blocks):
                inputs, channels = channels, spec.channels * 2**stage
                self.blocks.append(Residual(inputs, channels, spec.norm))
        self.classifier = nn.Linear(channels, classes)

    def embed(self, x: Tensor, *, fused: bool = False, generator: Generator | None = None) -> Tensor:
        x = self.stem(F.avg_pool2d(x, self.stride) if self.stride > 1 else x, fused)
        if self.large_stem:
            x = F.max_pool2d(x, 3, stride=2, padding=1)
        for block in self.blocks:
            x = block(x, fused)
        return x.mean((2, 3))


resnet18 = partial(ResNet, stages=(2, 2, 2, 2), large_stem=False)
resnet20 = partial(ResNet, stages=(3, 3, 3), large_stem=False)
resnet34 = partial(ResNet, stages=(3, 4, 6, 3), large_stem=False)
resnet18_imagenet = partial(ResNet, stages=(2, 2, 2, 2), large_stem=True)
