"""A few numbers for each image, which sum up its coarse look and are distributed about as noise is."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fedglad.training.examples import Examples

THUMBNAIL_SIDE = 8
ROWS_AT_ONCE = 64
RIDGE = 1e-4
"""Keeps the whitening finite for a class with fewer images than numbers."""


def principal_codes(examples: Examples, rows: Tensor, labels: Tensor, length: int) -> Tensor:
    """The leading principal components of these rows' thumbnails, with mean 0 and covariance I in each class.

    `labels` and the result have a row for every example.
    """
    pictures = (examples.batch(some)[0] for some in rows.split(ROWS_AT_ONCE))
    residuals = torch.cat(
        [F.adaptive_avg_pool2d(x, THUMBNAIL_SIDE).flatten(1).cpu() for x in pictures]
    ).double()
    classes = labels[rows].argsort(stable=True).split(labels[rows].unique(return_counts=True)[1].tolist())
    for members in classes:
        residuals[members] -= residuals[members].mean(0)
    axes = torch.linalg.eigh(residuals.T @ residuals).eigenvectors[:, -length:]
    axes = axes * axes.gather(0, axes.abs().argmax(0, keepdim=True)).sign()  # libraries differ in the sign

    codes = torch.zeros(len(examples), length)
    for members in classes:
        components = residuals[members] @ axes
        variances, turn = torch.linalg.eigh(components.T @ components / len(members))
        codes[rows[members]] = (components @ (turn * (variances + RIDGE).rsqrt()) @ turn.T).float()
    return codes
