"""Learning and scoring attributes, of which an image has any number."""

import torch
import torch.nn.functional as F
from torch import Tensor


def sigmoid_loss(logits: Tensor, targets: Tensor, /, *, reduction: str = "mean") -> Tensor:
    """The negative log-likelihood of each example's attributes. `reduction` is over the examples.

    It is a sum: a mean would divide the gradient by their number, and the usual rates would learn nothing.
    """
    each = F.binary_cross_entropy_with_logits(logits, targets.to(logits.dtype), reduction="none").sum(1)
    return each.sum() if reduction == "sum" else each.mean()


def attribute_accuracies(logits: Tensor, targets: Tensor) -> Tensor:
    return ((logits > 0) == targets.bool()).cpu().double().mean(0)


def majority_accuracies(targets: Tensor) -> Tensor:
    """For each attribute, the most that an answer which ignores the image can score on these targets."""
    shares = targets.cpu().double().mean(0)
    return torch.maximum(shares, 1 - shares)
