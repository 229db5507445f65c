"""A site's sums of features, each released once through a Gaussian mechanism.

Every bound follows from the features' unit length and from what has been released, so nothing is chosen by
looking at clean data.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fedglad.core.records import Tensors
from fedglad.privacy.clipping import clip

Release = Callable[[str, Callable[[], Tensor], float], tuple[Tensor, float]]
"""Pays for a named sum, which one example moves by at most a bound. Returns it noised, and the multiplier."""

DIRECTION, RADII, SUMS, SCATTER, PICTURE = "direction", "radii", "class sums", "scatter", "mean image"
QUERIES = {DIRECTION: (1, 0.04), RADII: (2, 0.03), SUMS: (1, 0.5), SCATTER: (1, 0.41), PICTURE: (1, 0.02)}
"""How often each is released, and its share of the budget, by the ledger's names."""

REACH = 0.85
"""Offsets are clipped at this share of their typical length."""
TALLY = 0.15
"""An example adds this share of the clip bound to its class's count, in the same release."""
LOG_LENGTH, LOG_RANGE = 2.0, 6.0
"""A backbone's features are taken to have a length between e⁻¹ and e⁵."""
PICTURE_SIDE = 8


def feature_sums(features: Tensor, labels: Tensor, classes: int, release: Release) -> Tensors:
    """Of the features at unit length. Offsets from a released centre are short, so they need less noise."""
    features = features.double().nan_to_num(0, 0, 0)
    units, members = F.normalize(features), F.one_hot(labels, classes).double().T
    levels = ((features.norm(dim=1).log() - LOG_LENGTH) / LOG_RANGE).clamp(-0.5, 0.5)

    def spread(offsets: Tensor, beside: Tensor) -> tuple[float, Tensor, Tensor]:
        """The mean squared length, erring wide; the number of examples; and the sum of `beside`."""
        rows = torch.stack([offsets.square().sum(1).clamp(max=1), torch.full_like(beside, 0.25), beside], 1)
        (square, quarter, total), multiplier = release(RADII, lambda: rows.sum(0), math.hypot(1, 0.25, 0.5))
        examples = (4 * quarter).clamp(min=1)
        return min(float((square.clamp(min=0) + multiplier) / examples), 1), examples, total

    direction = F.normalize(release(DIRECTION, lambda: units.sum(0), 1.0)[0], dim=0)
    square, examples, level = spread((units - direction) / math.sqrt(2), levels)
    centre, radius = (1 - square) * direction, math.sqrt(1 - (1 - square) ** 2)  # `square` is 1 − cosine

    bound = REACH * radius
    tallied = F.pad(clip(units - centre, bound), (0, 1), value=TALLY * bound)
    sums, multiplier = release(SUMS, lambda: members @ tallied, bound * math.hypot(1, TALLY))
    sums, counts = sums[:, :-1], sums[:, -1] / (TALLY * bound)

    # A class's own centre is nearer still, as far as it stands above its noise.
    doubt = 4 * multiplier**2 * len(centre)
    centres = centre + sums * (counts.clamp(min=0) / (counts.square() + doubt))[:, None]
    offsets = units - centres[labels]
    bound = REACH * radius * math.sqrt(2 * spread(offsets / (radius * math.sqrt(2)), 0 * levels)[0])
    offsets = clip(offsets, bound)
    scatter, of_scatter = release(SCATTER, lambda: offsets.T @ offsets, bound**2)
    return {
        "counts": counts,
        "centre": centre,
        "sums": sums,
        "scatter": upper((scatter + scatter.T) / 2),
        "examples": examples,
        "log lengths": level * LOG_RANGE + examples * LOG_LENGTH,
        "noise": centre.new_tensor([multiplier, of_scatter * bound**2 / math.sqrt(2)]),
    }


def mean_image(thumbnails: Callable[[], Tensor], examples: float, release: Release) -> Tensor:
    """Of all classes together: noise that differed by class would be learned as if it were the class."""

    def total() -> Tensor:
        offsets = thumbnails().double().nan_to_num(0.5).clamp(0, 1) - 0.5
        return offsets.sum(0) / math.sqrt(offsets.shape[1:].numel())

    noised, _ = release(PICTURE, total, 0.5)
    return 0.5 + noised * math.sqrt(noised.numel()) / examples


def upper(symmetric: Tensor) -> Tensor:
    return symmetric[*torch.triu_indices(*symmetric.shape)]
