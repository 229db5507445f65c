"""torchvision's classifiers, with random weights and their own norms. Nothing is downloaded."""

import torch
import torchvision
from torch import Generator, Tensor, nn
from torch.nn import functional as F

from fedglad.models.adapter import Adapted
from fedglad.models.names import TORCHVISION, ModelSpec
from fedglad.models.network import Shape

_SMALLEST_SIDES = {"alexnet": 64, "inception": 96}
_FIXED_SIDES = {"vit": 224, "maxvit": 224}
_ONE_HEAD = {"aux_logits": False, "init_weights": True}


class Torchvision(Adapted):
    """Grey images are repeated over three channels, and resized where the network cannot take their size."""

    def __init__(self, spec: ModelSpec, shape: Shape, classes: int) -> None:
        name = spec.name.removeprefix(TORCHVISION)
        family = name.partition("_")[0]
        arguments = _ONE_HEAD if family in ("googlenet", "inception") else {}
        with torch.device("cpu"):  # RegNet computes its widths with tensors, so "meta" will not do
            module = torchvision.models.get_model(name, weights=None, num_classes=classes, **arguments)
            if family == "squeezenet1":  # it classifies with a convolution, before pooling
                dropout, conv, _, pool = module.classifier
                module.classifier = nn.Sequential(
                    dropout, pool, nn.Flatten(), nn.Linear(conv.in_channels, classes)
                )
        super().__init__(module)
        self.size = [
            _FIXED_SIDES.get(family, max(side, _SMALLEST_SIDES.get(family, 0))) for side in shape[1:]
        ]

    def embed(self, x: Tensor, *, fused: bool = False, generator: Generator | None = None) -> Tensor:
        if list(x.shape[2:]) != self.size:
            x = F.interpolate(x, self.size, mode="bilinear")
        return super().embed(x.expand(-1, 3, -1, -1), generator=generator)
