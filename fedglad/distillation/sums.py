"""What a site uploads for a frozen backbone. It all adds up over sites, however their classes differ.

For each class: its count, the sum of its features less a centre, a small mean image, and the moments of the
backbone's inner activations, which tell of texture. For all classes together: the scatter about their means.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fedglad.core.compute import Compute
from fedglad.core.records import Forms, Tensors
from fedglad.models.backbones import Backbone
from fedglad.models.network import Shape
from fedglad.privacy import sums as private
from fedglad.training.examples import RealExamples, in_order
from fedglad.training.frozen import real_features

PICTURE_SIDE = 16
TEXTURE_EXAMPLES = 16
"""Of each class at a site. Each has hundreds of positions, so few are enough."""
TEXTURE = "texture "
BATCH = 64


def exact_sums(backbone: Backbone, examples: RealExamples, classes: int, compute: Compute) -> Tensors:
    features, labels = real_features(backbone, examples, compute).cpu().double(), examples.class_ids
    members = F.one_hot(labels, classes).double().T
    counts, sums = members.sum(1), members @ features
    offsets = features - (sums / counts.clamp(min=1)[:, None])[labels]
    found = {
        "counts": counts,
        "centre": torch.zeros(backbone.width),
        "sums": sums,
        "scatter": private.upper(offsets.T @ offsets),
        "examples": counts.sum(),
        "log lengths": torch.zeros(()),
        "noise": torch.zeros(2),
    }
    (found["images"],) = _class_means(examples, classes, lambda x: [F.adaptive_avg_pool2d(x, PICTURE_SIDE)])
    spaced = [
        (labels == label).nonzero()[:: -(-int(count) // TEXTURE_EXAMPLES) or 1, 0]
        for label, count in enumerate(counts)
    ]
    textures = _class_means(examples.subset(torch.cat(spaced)), classes, lambda x: backbone.textured(x)[1])
    return _stored(found | {f"{TEXTURE}{k}": texture for k, texture in enumerate(textures)})


def noised_sums(
    backbone: Backbone, examples: RealExamples, classes: int, compute: Compute, release: private.Release
) -> Tensors:
    """There is no texture: it would take budget from the features."""

    def thumbnails() -> Tensor:
        batches = (examples.normalisation.undo(images) for images, _ in in_order(examples, BATCH))
        return torch.cat([F.adaptive_avg_pool2d(pixels, private.PICTURE_SIDE).cpu() for pixels in batches])

    features = real_features(backbone, examples, compute).cpu()
    found = private.feature_sums(features, examples.class_ids, classes, release)
    found["images"] = private.mean_image(thumbnails, float(found["examples"]), release)[None]
    return _stored(found)


def sum_forms(backbone: Backbone, shape: Shape, classes: int, noised: bool) -> Forms:
    width, (channels, _, _) = backbone.width, shape
    rows, side = (1, private.PICTURE_SIDE) if noised else (classes, PICTURE_SIDE)
    shapes: dict[str, tuple[int, ...]] = {
        "counts": (classes,),
        "centre": (width,),
        "sums": (classes, width),
        "scatter": (width * (width + 1) // 2,),
        "examples": (),
        "log lengths": (),
        "noise": (2,),
        "images": (rows, channels, side, side),
    }
    for k, texture in enumerate(() if noised else backbone.textured(torch.zeros(1, *shape))[1]):
        shapes[f"{TEXTURE}{k}"] = (classes, *texture.shape[1:])
    return {name: (torch.float32, size) for name, size in shapes.items()}


def pooled_means(sites: Sequence[Tensors], name: str, labels: Tensor) -> Tensor:
    """Of something that each site averaged over each class or, with noise, over all its examples.

    A noised mean errs inversely to the size that it was divided by, so that size's square weighs it.
    """
    means, counts, sizes = (torch.stack([site[x] for site in sites]) for x in (name, "counts", "examples"))
    weights = sizes[:, None].square() if means.shape[1] == 1 else counts
    pooled = torch.einsum("kc,kc...->c...", weights / weights.sum(0).clamp(min=1e-9), means)
    return pooled.expand(counts.shape[1], *pooled.shape[1:])[labels]


@torch.no_grad()
def _class_means(
    examples: RealExamples, classes: int, measure: Callable[[Tensor], list[Tensor]]
) -> list[Tensor]:
    device = examples.normalisation.mean.device
    shares = 1 / torch.bincount(examples.class_ids, minlength=classes).clamp(min=1).to(device)
    blank = torch.zeros(1, *examples.split_images.shape[1:], device=device)
    means = [x.new_zeros(classes, *x.shape[1:]) for x in measure(blank)]
    for images, labels in in_order(examples, BATCH) if len(examples) else ():
        weights = F.one_hot(labels, classes) * shares
        for mean, values in zip(means, measure(examples.normalisation.undo(images)), strict=True):
            mean += torch.einsum("nc,n...->c...", weights, values)
    return means


def _stored(sums: Tensors) -> Tensors:
    return {name: x.cpu().float() for name, x in sums.items()}
