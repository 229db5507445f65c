"""Training with a frozen backbone: a logistic head on the features of unaugmented images."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from fedglad.core.compute import Compute
from fedglad.models.backbone_network import Pretrained
from fedglad.models.names import ModelSpec
from fedglad.training.examples import Examples, ImageSet, Normalisation, in_order
from fedglad.training.frozen import cached_for
from fedglad.training.logistic import WEIGHT_DECAY, logistic_head

BATCH = 32


@dataclass(frozen=True)
class LinearProbe:
    """It takes the place of a `Recipe`."""

    optimizer: Literal["lbfgs"] = "lbfgs"
    weight_decay: float = WEIGHT_DECAY

    @staticmethod
    def for_real_data(examples: int) -> "LinearProbe":
        """A set's decay would underfit thousands of examples."""
        return LinearProbe(weight_decay=min(WEIGHT_DECAY, 0.1 / examples))

    def steps(self, examples: int) -> float:
        """Its cost, which is one pass over the examples."""
        return examples / BATCH

    @torch.no_grad()
    def fit(self, network: Pretrained, examples: Examples, levels: Normalisation, compute: Compute) -> None:
        if isinstance(examples, ImageSet):
            examples = replace(examples, images=as_exported(examples.images, levels))
        features, targets = [], []
        for inputs, labels in in_order(cached_for(network, examples, compute), BATCH):
            compute.stop_if_abandoned()
            features.append(network.embed(inputs))
            targets.append(labels)
        head = network.classifier
        weight, bias = logistic_head(
            torch.cat(features), torch.cat(targets), head.out_features, self.weight_decay
        )
        head.load_state_dict({"weight": weight, "bias": bias})


def is_frozen(spec: ModelSpec) -> bool:
    return spec.pretrained and not spec.fine_tune


def as_exported(images: Tensor, levels: Normalisation) -> Tensor:
    """What a PNG would keep. A set can hide much from a fixed network in the bits that are lost."""
    return levels.apply((levels.undo(images).clamp(0, 1) * 255).round() / 255)
