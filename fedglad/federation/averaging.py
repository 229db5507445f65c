"""Averages over clients."""

from collections.abc import Sequence

from fedglad.core.records import Tensors
from fedglad.federation.messages import Upload


def shares(uploads: Sequence[Upload]) -> list[float]:
    """Each upload's fraction of the examples of the clients that replied."""
    total = sum(upload.examples for upload in uploads)
    return [upload.examples / total for upload in uploads]


def average(uploads: Sequence[Upload], part: str) -> Tensors:
    """The mean of one part, weighted by sample count and summed in the order given.

    Integer tensors are counters, and are taken from the first upload.
    """
    parts, weights = [upload.content.parts[part] for upload in uploads], shares(uploads)
    mean = {}
    for name, first in parts[0].items():
        if not first.is_floating_point():
            mean[name] = first
            continue
        mean[name] = first * weights[0]
        for tensors, weight in zip(parts[1:], weights[1:], strict=True):
            mean[name].add_(tensors[name], alpha=weight)
    return mean
