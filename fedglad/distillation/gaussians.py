"""The Gaussians that the sites' sums define together: a mean for each class, and one covariance."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedglad.core.records import Tensors
from fedglad.privacy.sums import TALLY

SHRINKAGE = 0.05
"""The share of the mean variance that a head adds to every one."""
NOISE_DAMPING = 0.2
"""And the share of the noise in the covariance."""
TRUST = 4.0
"""A noised sum counts half where its noise is a quarter of the features' spread."""
LENGTH_SPREAD = 0.25
"""Private sums are of unit features. This is the assumed deviation of the real lengths, over their mean."""
LEAST_SIGNAL = 0.7
"""A class is left out unless the features' spread is this many times the noise in its mean."""


@dataclass(frozen=True)
class Gaussians:
    labels: Tensor
    """The classes that are present. Everything else has a row for each."""
    means: Tensor
    variances: Tensor
    axes: Tensor
    """The covariance within a class is axes · diag(variances) · axesᵀ."""
    noise: float
    """The scale of the eigenvalues of the noise that the covariance had."""

    @property
    def damped(self) -> Tensor:
        return self.variances + SHRINKAGE * self.variances.mean() + NOISE_DAMPING * self.noise + 1e-12

    def head(self, classes: int) -> tuple[Tensor, Tensor]:
        """Linear discriminant analysis with equal priors, as a layer's weight and bias."""
        centre = self.means.mean(0)
        rows = (self.means - centre) @ self.axes / self.damped @ self.axes.T
        biases = -((self.means + centre) / 2 * rows).sum(1)
        # The rows sum to zero, so the mean logit is the mean bias. An absent class stays far below that.
        weight, bias = rows.new_zeros(classes, rows.shape[1]), (biases.mean() - 1e4).repeat(classes)
        weight[self.labels], bias[self.labels] = rows, biases
        return weight, bias


def combined(sites: Sequence[Tensors], unit: bool) -> Gaussians | None:
    """Exactly those of the pooled features, if no noise was added. None if no two classes are present.

    A site that has few of a class adds mostly noise to its sum, so such sums are weighted down. `unit` says
    that the features have length 1 by nature.
    """
    width = sites[0]["sums"].shape[1]

    def stacked(name: str) -> Tensor:
        return torch.stack([site[name].cpu().double() for site in sites])

    noised, examples, (of_sums, of_scatter) = stacked("counts"), stacked("examples"), stacked("noise").T
    counts = _likely_counts(noised, examples, of_sums / TALLY)
    sums = stacked("sums") + counts[..., None] * stacked("centre")[:, None]
    half = TRUST * of_sums * width**0.5
    trust, site_trust = _trust(counts, half[:, None]), _trust(examples, half)
    totals, doubts = (trust * counts).sum(0), (trust * of_sums[:, None]).norm(dim=0)
    if len(labels := (totals > doubts * max(LEAST_SIGNAL * width**0.5, 3 / TALLY)).nonzero()[:, 0]) < 2:
        return None
    counts, sums, trust = (x[:, labels] for x in (counts, sums, trust))
    means = (trust[..., None] * sums).sum(0) / totals[labels, None]

    # Each site's scatter is about its own class means, so their distances from the pooled ones are added.
    scales = (trust / counts.clamp(min=1)).sqrt()
    apart = ((sums - counts[..., None] * means) * scales[..., None]).flatten(0, 1)
    within, (rows, columns) = torch.zeros(width, width).double(), torch.triu_indices(width, width)
    within[rows, columns] = within[columns, rows] = sum(
        weight * site["scatter"].cpu().double() for weight, site in zip(site_trust, sites, strict=True)
    )
    size = site_trust @ examples
    within, centre = (within + apart.T @ apart) / size, means.mean(0)
    length, noise = 1.0, float((site_trust * of_scatter).norm() * width**0.5 / size)
    if noise and not unit:
        length = float((site_trust @ stacked("log lengths") / size).clamp(-10, 10).exp())
        within = within + LENGTH_SPREAD**2 * torch.outer(centre, centre)
    variances, axes = torch.linalg.eigh(within)
    variances = denoised(variances, noise) * length**2
    return Gaussians(labels, (length * means).float(), variances.float(), axes.float(), noise * length**2)


def denoised(eigenvalues: Tensor, noise: float) -> Tensor:
    """The true variance along each eigenvector of a matrix to which symmetric Gaussian noise was added.

    Noise spreads eigenvalues apart. This takes that back (Bun, Allez, Bouchaud and Potters, 2016).
    """
    if noise:
        gaps, blur = eigenvalues[:, None] - eigenvalues, 2 * noise / len(eigenvalues) ** 0.5
        eigenvalues = eigenvalues - 2 * noise**2 * (gaps / (gaps**2 + blur**2)).mean(1)
    return eigenvalues.clamp(min=0)


def _likely_counts(noised: Tensor, examples: Tensor, deviations: Tensor) -> Tensor:
    """Sites × classes, drawn towards an even split as far as noise explains their differences."""
    even = examples[:, None] * noised.sum(0).clamp(min=0) / examples.sum().clamp(min=1)
    noise = deviations[:, None].square()
    skew = ((noised - even).square() - noise).sum().clamp(min=0) / even.square().sum().clamp(min=1)
    return noised + (even - noised) * noise / (noise + skew * even.square()).clamp(min=1e-12)


def _trust(counts: Tensor, half: Tensor) -> Tensor:
    return counts.clamp(min=0) / (counts.clamp(min=0) + half).clamp(min=1e-9)
