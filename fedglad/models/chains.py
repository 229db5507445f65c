"""The architectures that are a plain chain of blocks: ConvNet, AlexNet and VGG11."""

from torch import Generator, Tensor, nn
from torch.nn import functional as F

from fedglad.core.errors import InputError
from fedglad.models.block import ConvBlock
from fedglad.models.kernel.binding import Pool
from fedglad.models.names import CONVNET_DEPTH, PUBLISHED_WIDTHS, ModelSpec
from fedglad.models.network import Network, Shape

Stage = tuple[int, int, Pool]
"""A block's kernel size, its channels at the published width, and its pooling."""


class Chain(Network):
    def __init__(self, spec: ModelSpec, shape: Shape, classes: int, stages: list[Stage], norm: str) -> None:
        super().__init__()
        channels, height, width = shape
        self.stride, shrink = spec.stride, spec.stride * 2 ** sum(pool != "none" for _, _, pool in stages)
        if min(height, width) < shrink:
            raise InputError(
                f"{spec.label} needs images of at least {shrink} px, and these are "
                f"{height}×{width}. Choose a shallower model or a higher resolution."
            )
        self.blocks = nn.ModuleList()
        for kernel, published, pool in stages:
            inputs, channels = channels, published * spec.channels // PUBLISHED_WIDTHS[spec.name]
            self.blocks.append(ConvBlock(inputs, channels, norm, kernel=kernel, pool=pool))
        self.classifier = nn.Linear(channels * (height // shrink) * (width // shrink), classes)

    def embed(self, x: Tensor, *, fused: bool = False, generator: Generator | None = None) -> Tensor:
        if self.stride > 1:
            x = F.avg_pool2d(x, self.stride)
        for block in self.blocks:
            x = block(x, fused)
        return x.flatten(1)


def convnet(spec: ModelSpec, shape: Shape, classes: int) -> Network:
    """The network of Gidaris and Komodakis (2018), on which dataset distillation is usually measured."""
    stage: Stage = (3, 128, "average")
    return Chain(spec, shape, classes, [stage] * (spec.depth or CONVNET_DEPTH), spec.norm)


def alexnet(spec: ModelSpec, shape: Shape, classes: int) -> Network:
    """Krizhevsky et al. (2012), in its usual form for small images."""
    stages: list[Stage] = [
        (5, 128, "max"),
        (5, 192, "max"),
        (3, 256, "none"),
        (3, 192, "none"),
        (3, 192, "max"),
    ]
    return Chain(spec, shape, classes, stages, "none")


def vgg11(spec: ModelSpec, shape: Shape, classes: int) -> Network:
    """Configuration A of Simonyan and Zisserman (2015), with one linear layer."""
    stages: list[Stage] = [(3, 64, "max"), (3, 128, "max")]
    for channels in (256, 512, 512):
        stages += [(3, channels, "none"), (3, channels, "max")]
    return Chain(spec, shape, classes, stages, spec.norm)
