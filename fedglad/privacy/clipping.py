"""Bounding what one example can contribute."""

import torch
from torch import Tensor


def clip_factors(norms: Tensor, bound: float) -> Tensor:
    """What scales each example to a norm of at most `bound`: zero, if its norm is not finite."""
    return torch.where(norms.isfinite(), bound / norms.clamp(min=bound), 0)


def clip(rows: Tensor, bound: float) -> Tensor:
    """Each row of an N×D matrix, at a norm of at most `bound`. A row that is not finite becomes zero.

    It is differentiable, so that synthetic images can be clipped as real ones are.
    """
    rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
    return rows.nan_to_num(0, 0, 0) * clip_factors(rows.norm(dim=1), bound)[:, None]
