"""Distances between synthetic and real images: the root of the mean squared difference of pixels, 0 to 1."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fedglad.training.examples import ImageSet, Normalisation, RealExamples, in_order

RUNNERS_UP = 5

_VALUES_AT_ONCE = 1 << 22
_LEVEL = 1 / 255


@dataclass(frozen=True)
class NearestDistances:
    """Between a set's pictures and some real images. All of it is on the CPU."""

    to_real: Tensor
    """For each picture, the distance to the nearest real image."""
    nearest_real: Tensor
    """That image's place among them."""
    to_set: Tensor
    """For each real image, the distances to its few nearest pictures, nearest first."""
    classes: Tensor

    def scores(self) -> Tensor:
        """High where one picture is much nearer than the next few. A plain image is near them all."""
        nearest, others = self.to_set[:, 0], self.to_set[:, 1:]
        return -(nearest + _LEVEL) / (others.mean(1) + _LEVEL if others.numel() else 1)


def pictures_of(images: ImageSet, normalisation: Normalisation) -> Tensor:
    """Each tile as pixels, at the size at which it is stored."""
    pixels, across = normalisation.undo(images.images).clamp(0, 1), math.isqrt(images.tiles)
    pieces = pixels.unflatten(3, (across, -1)).unflatten(2, (across, -1))
    return pieces.permute(0, 2, 4, 1, 3, 5).flatten(0, 2)


def shrunk_like(pictures: Tensor, images: Tensor, normalisation: Normalisation) -> Tensor:
    """Real images as pixels, shrunk as a tile is: otherwise a copy would hide behind its blur."""
    return F.avg_pool2d(normalisation.undo(images), images.shape[2] // pictures.shape[2])


def nearest_distances(pictures: Tensor, splits: Sequence[RealExamples]) -> NearestDistances:
    flat = pictures.flatten(1)
    to_real, nearest_real = flat.new_full((len(flat),), torch.inf), flat.new_zeros(len(flat)).long()
    to_set, start = [], 0
    for split in splits:
        batch = max(_VALUES_AT_ONCE // max(len(flat), split.split_images[0].numel()), 1)
        for images, _ in in_order(split, batch):
            real = shrunk_like(pictures, images, split.normalisation).flatten(1)
            distances = torch.cdist(real, flat) / math.sqrt(flat.shape[1])
            least, place = distances.min(0)
            nearest_real = torch.where(least < to_real, place + start, nearest_real)
            to_real, start = torch.minimum(to_real, least), start + len(real)
            to_set.append(distances.topk(min(1 + RUNNERS_UP, len(flat)), largest=False).values.cpu())
    classes = torch.cat([split.class_ids for split in splits])
    return NearestDistances(to_real.cpu(), nearest_real.cpu(), torch.cat(to_set), classes)
