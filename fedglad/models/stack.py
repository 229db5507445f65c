"""Several networks of one architecture as one, so that each of a GPU's kernels serves them all."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.func import functional_call

from fedglad.models.chains import Chain
from fedglad.models.network import Network
from fedglad.models.resnet import ResNet

MAX_VALUES = 1 << 24
"""In the first layer's output. A stack with more fills a GPU already, and would only take its memory."""
MAX_PARAMETERS = 1 << 26
"""Training holds six copies of each, however small the batches are: 1.6 GB."""


def stack_size(network: Network, pixels: int) -> int:
    """How many like it make a stack, on batches of so many pixels. Dropout and batch norm rule one out."""
    if type(network) not in (Chain, ResNet) or list(network.buffers()):
        return 1
    values, parameters = pixels * len(next(network.parameters())), sum(map(torch.numel, network.parameters()))
    return max(min(MAX_VALUES // values, MAX_PARAMETERS // parameters), 1)


class Stack(nn.Module):
    """Copies of the members' parameters, along a new first axis. Images and outputs have that axis too."""

    def __init__(self, members: Sequence[Network]) -> None:
        super().__init__()
        alike = zip(*(member.parameters() for member in members), strict=True)
        self.body = copy.deepcopy(members[0], {id(own[0]): nn.Parameter(torch.stack(own)) for own in alike})
        self.classifier = self.body.classifier
        self.body.set_submodule("classifier", nn.Identity())

    def embed(self, images: Tensor) -> Tensor:
        parameters = dict[str, Tensor](self.body.named_parameters())
        return torch.vmap(functional_call, (None, 0, 0))(self.body, parameters, images)

    def forward(self, images: Tensor) -> Tensor:
        return torch.baddbmm(self.classifier.bias[:, None], self.embed(images), self.classifier.weight.mT)
