"""Launches the Triton programs. Importing this module needs Triton."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stylegan_xl.ops import triton_programs
from stylegan_xl.ops.fused import Step
from stylegan_xl.ops.resampling import Resampling, separable_taps


class TritonKernel:
    """Both passes of a single step, on contiguous tensors."""

    layout = torch.contiguous_format

    def forward(self, x: Tensor, steps: Sequence[Step]) -> tuple[Tensor, list[Tensor]]:
        (step,) = steps
        y = x.new_empty((*x.shape[:2], *step.resampling.output_size(*x.shape[2:])))
        _launch(triton_programs.forward, _tiles(y), step, x, y)
        return y, [x]

    def backward(
        self, grad_y: Tensor, steps: Sequence[Step], kept: Sequence[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        (step,), (x,) = steps, kept
        grad_x = x.new_empty(x.shape)
        sums = x.new_empty((*x.shape[:2], _tiles(x), 3), dtype=torch.float32)
        _launch(triton_programs.backward, _tiles(x), step, x, grad_y, grad_x, sums)
        return grad_x, [sums.sum(dim=2).permute(2, 0, 1)]


def _tiles(maps: Tensor) -> int:
    return math.prod(math.ceil(size / triton_programs.TILE.value) for size in maps.shape[2:])


def _launch(program: Any, tiles: int, step: Step, x: Tensor, *maps: Tensor) -> None:
    resampling, planes = step.resampling, x.shape[:2]
    per_plane = [
        x.new_full(planes, neutral, dtype=torch.float32)
        if factor is None
        else factor.expand(planes).contiguous()
        for factor, neutral in zip(step.factors, (1, 0, 1), strict=True)
    ]
    with torch.cuda.device_of(x):
        program[(planes.numel() * tiles,)](
            x,
            *maps,
            *per_plane,
            *resampling.plan(_grids, *x.shape[2:], x.dtype, x.device),
            float(resampling.slope),
            torch.finfo(torch.float32).max if resampling.clamp is None else float(resampling.clamp),
            PRECISION="tf32x3" if x.dtype == torch.float32 else "tf32",
            num_stages=1,  # pipelining these short loops only spills registers
        )


def _grids(
    resampling: Resampling, height: int, width: int, dtype: torch.dtype, device: torch.device
) -> list[Tensor]:
    """The grids of x and y, and their taps."""
    up_taps, down_taps = separable_taps(resampling, dtype)
    left, _, top, _ = resampling.padding
    taps = [*(terms.flip(1) for terms in up_taps), *down_taps]
    axes = zip(
        (height, width, *resampling.output_size(height, width)),
        (resampling.up,) * 2 + (resampling.down,) * 2,
        (top, left, *(terms.shape[1] - 1 for terms in down_taps)),
        taps,
        strict=True,
    )
    fields, offset = [], 0
    for size, factor, padding, terms in axes:
        fields.append([size, factor, padding, terms.shape[1], len(terms), offset])
        offset += terms.numel()
    grids = [torch.tensor(grid, dtype=torch.int32, device=device) for grid in (fields[:2], fields[2:])]
    return [*grids, torch.cat([terms.flatten() for terms in taps]).float().to(device)]
