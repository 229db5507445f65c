"""What a trained network says about examples, with no augmentation."""

from dataclasses import replace

import torch
from torch import Tensor

from fedglad.core.compute import Compute
from fedglad.models.network import Network
from fedglad.training.examples import Examples, ImageSet, in_order
from fedglad.training.frozen import cached_for


@torch.no_grad()
def predict(network: Network, examples: Examples, batch_size: int, compute: Compute) -> tuple[Tensor, Tensor]:
    """Every example's logits and target."""
    examples = cached_for(network.eval(), examples, compute)
    with compute.autocast():
        pairs = [(network(images, fused=True), targets) for images, targets in in_order(examples, batch_size)]
    logits, targets = zip(*pairs, strict=True)
    return torch.cat(logits).float(), torch.cat(targets)


def accuracy(network: Network, examples: Examples, batch_size: int, compute: Compute) -> float:
    logits, labels = predict(network, examples, batch_size, compute)
    return int((logits.argmax(1) == labels).sum()) / len(labels)


def with_soft_labels(images: ImageSet, teacher: Network, batch_size: int, compute: Compute) -> ImageSet:
    """The set, with each tile labelled by the teacher's probabilities."""
    logits, _ = predict(teacher, images, batch_size, compute)
    return replace(images, soft_labels=logits.softmax(1).unflatten(0, (-1, images.tiles)))
