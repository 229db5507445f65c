"""The Triton programs. Each computes a square tile of one channel of one image.

A filter with its change of rate is a banded matrix between a coarse grid (x's or y's) and the fine grid.
A program builds square pieces of those matrices from the taps and multiplies by them, so the fine grid stays
in registers. The backward pass upsamples x again instead of reading a record.

An axis of a coarse grid is described by AXIS_FIELDS integers: its size, the factor, the padding, and the
count, terms and offset of its taps. Coarse sample i meets fine sample j by tap i·factor + padding − j.
A grid is its vertical axis followed by its horizontal one.
"""

# Triton reads annotations as its own types, so only constants carry one.
# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

TILE = tl.constexpr(32)
FACTOR, PADDING, COUNT, TERMS, OFFSET, AXIS_FIELDS = map(tl.constexpr, range(1, 7))  # the size comes first


@triton.jit
def forward(x, y, scale, bias, out_scale, x_grid, y_grid, taps, slope, clamp, PRECISION: tl.constexpr):
    plane, top, left = _locate(y_grid)
    gain, shift = tl.load(scale + plane), tl.load(bias + plane)
    first_row, end_row = _fine_range(y_grid, top)
    first_column, end_column = _fine_range(y_grid + AXIS_FIELDS, left)
    result = tl.full((TILE, TILE), 0, tl.float32)
    for row in range(first_row, end_row, TILE):
        for column in range(first_column, end_column, TILE):
            fine = _upsample(x, plane, gain, shift, x_grid, taps, row, column, PRECISION)
            fine, _ = _activate(fine, slope, clamp)
            result = _downsample(result, fine, y_grid, taps, row, column, top, left, PRECISION)
    offsets, inside = _tile(y_grid, plane, top, left)
    tl.store(y + offsets, result * tl.load(out_scale + plane), inside)


@triton.jit
def backward(
    x,
    grad_y,
    grad_x,
    sums,
    scale,
    bias,
    out_scale,
    x_grid,
    y_grid,
    taps,
    slope,
    clamp,
    PRECISION: tl.constexpr,
):
    """`sums` gets this tile's share of the gradients of scale, bias and out_scale."""
    plane, top, left = _locate(x_grid)
    gain, shift = tl.load(scale + plane), tl.load(bias + plane)
    first_row, end_row = _fine_range(x_grid, top)
    first_column, end_column = _fine_range(x_grid + AXIS_FIELDS, left)
    result = tl.full((TILE, TILE), 0, tl.float32)
    grad_out_scale = tl.full((TILE, TILE), 0, tl.float32)
    for row in range(first_row, end_row, TILE):
        for column in range(first_column, end_column, TILE):
            fine = _upsample(x, plane, gain, shift, x_grid, taps, row, column, PRECISION)
            fine, slopes = _activate(fine, slope, clamp)
            grad = _upsample(grad_y, plane, 1.0, 0.0, y_grid, taps, row, column, PRECISION)
            owned = _owns(x_grid, top, row)[:, None] & _owns(x_grid + AXIS_FIELDS, left, column)[None, :]
            grad_out_scale += tl.where(owned, grad * fine, 0.0)
            result = _downsample(result, grad * slopes, x_grid, taps, row, column, top, left, PRECISION)
    offsets, inside = _tile(x_grid, plane, top, left)
    result = tl.where(inside, result * tl.load(out_scale + plane), 0.0)
    tl.store(grad_x + offsets, result * gain, inside)
    share = sums + 3 * tl.program_id(0).to(tl.int64)
    tl.store(share, tl.sum(result * tl.load(x + offsets, inside, 0.0).to(tl.float32)))
    tl.store(share + 1, tl.sum(result))
    tl.store(share + 2, tl.sum(grad_out_scale))


@triton.jit
def _activate(fine, slope, clamp):
    """The activation and its derivative."""
    slopes = tl.where(fine > 0, 1.0, slope)
    leaky = fine * slopes
    clamped = tl.abs(leaky) > clamp
    return tl.where(clamped, tl.where(fine > 0, clamp, -clamp), leaky), tl.where(clamped, 0.0, slopes)


@triton.jit
def _upsample(source, plane, gain, shift, grid, taps, row, column, PRECISION: tl.constexpr):
    """The fine tile at (row, column) of source·gain + shift."""
    first_top, end_top = _coarse_range(grid, row)
    first_left, end_left = _coarse_range(grid + AXIS_FIELDS, column)
    fine = tl.full((TILE, TILE), 0, tl.float32)
    for top in range(first_top, end_top, TILE):
        for left in range(first_left, end_left, TILE):
            offsets, inside = _tile(grid, plane, top, left)
            coarse = tl.where(
                inside, tl.load(source + offsets, inside, 0.0).to(tl.float32) * gain + shift, 0.0
            )
            for term in range(tl.load(grid + TERMS)):
                vertical, horizontal = _bands(grid, taps, term, row, column, top, left)
                half = tl.dot(vertical, coarse, input_precision=PRECISION)
                fine = tl.dot(half, tl.trans(horizontal), fine, input_precision=PRECISION)
    return fine


@triton.jit
def _downsample(coarse, fine, grid, taps, row, column, top, left, PRECISION: tl.constexpr):
    """Add a fine tile's share to the coarse tile at (top, left)."""
    for term in range(tl.load(grid + TERMS)):
        vertical, horizontal = _bands(grid, taps, term, row, column, top, left)
        half = tl.dot(fine, horizontal, input_precision=PRECISION)
        coarse = tl.dot(tl.trans(vertical), half, coarse, input_precision=PRECISION)
    return coarse


@triton.jit
def _bands(grid, taps, term, row, column, top, left):
    return _band(grid, taps, term, row, top), _band(grid + AXIS_FIELDS, taps, term, column, left)


@triton.jit
def _band(axis, taps, term, fine, coarse):
    """A [fine, coarse] piece of the matrix."""
    count = tl.load(axis + COUNT)
    tap = _last_fine(axis, tl.arange(0, TILE)[None, :] + coarse) - (tl.arange(0, TILE)[:, None] + fine)
    return tl.load(taps + tl.load(axis + OFFSET) + term * count + tap, (tap >= 0) & (tap < count), 0.0)


@triton.jit
def _last_fine(axis, coarse):
    """The last fine sample that a coarse one meets."""
    return coarse * tl.load(axis + FACTOR) + tl.load(axis + PADDING)


@triton.jit
def _fine_range(axis, coarse):
    """The fine samples that a coarse tile meets."""
    last = tl.minimum(coarse + TILE, tl.load(axis)) - 1
    return _last_fine(axis, coarse) + 1 - tl.load(axis + COUNT), _last_fine(axis, last) + 1


@triton.jit
def _coarse_range(axis, fine):
    """The coarse samples that a fine tile meets."""
    factor, start = tl.load(axis + FACTOR), fine - tl.load(axis + PADDING)
    end = (start + TILE + tl.load(axis + COUNT) - 2) // factor + 1
    return tl.maximum(start, 0) // factor, tl.minimum(end, tl.load(axis))


@triton.jit
def _owns(axis, coarse, fine):
    """Neighbouring tiles meet some of the same fine samples. Each is counted by the last such tile."""
    next_first, _ = _fine_range(axis, coarse + TILE)
    return (fine + tl.arange(0, TILE) < next_first) | (coarse + TILE >= tl.load(axis))


@triton.jit
def _locate(grid):
    """This program's plane and the corner of its tile."""
    down, across = (tl.load(grid) + TILE - 1) // TILE, (tl.load(grid + AXIS_FIELDS) + TILE - 1) // TILE
    index = tl.program_id(0)
    return (index // (down * across)).to(tl.int64), index // across % down * TILE, index % across * TILE


@triton.jit
def _tile(grid, plane, top, left):
    """A coarse tile's offsets in its tensor, and which of them exist."""
    height, width = tl.load(grid), tl.load(grid + AXIS_FIELDS)
    rows, columns = top + tl.arange(0, TILE)[:, None], left + tl.arange(0, TILE)[None, :]
    return plane * height * width + (rows * width + columns), (rows < height) & (columns < width)
