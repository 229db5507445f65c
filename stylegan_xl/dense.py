"""The fully connected layer."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from stylegan_xl.description import DenseSpec


class Dense(nn.Module):
    """Ignores autocast: it costs little, and its rounding errors reach every pixel."""

    def __init__(self, spec: DenseSpec) -> None:
        super().__init__()
        self.spec = spec
        self.weight = nn.Parameter(torch.empty(spec.outputs, spec.inputs))
        self.bias = nn.Parameter(torch.zeros(spec.outputs))

    def forward(self, x: Tensor) -> Tensor:
        spec, x = self.spec, x.to(self.weight.dtype)
        with torch.autocast(x.device.type, enabled=False):
            y = torch.addmm(self.bias, x, self.weight.T, beta=spec.bias_gain, alpha=spec.weight_gain)
        return F.leaky_relu(y, 0.2) * math.sqrt(2) if spec.activation == "lrelu" else y
