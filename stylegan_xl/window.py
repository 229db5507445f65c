"""The part of a layer's work that reaches the image. Near the last layer, some of the margin does not."""

from dataclasses import replace
from typing import NamedTuple

from stylegan_xl.description import LayerSpec
from stylegan_xl.ops import Resampling
from stylegan_xl.ops.resampling import extent


class Window(NamedTuple):
    """How to compute a square of a layer's output."""

    source: slice  # the rows and columns of the input that it needs
    padding: int  # of the convolution
    resampling: Resampling


def window(spec: LayerSpec, resampling: Resampling, wanted: slice) -> Window:
    """The least work that gives the rows and columns `wanted` of the layer's output."""
    up, down, spread = resampling.up, resampling.down, spec.kernel - 1
    left, _, top, _ = resampling.padding

    # What the filters read along each axis, counted in samples of the convolution's upsampled output.
    taps = zip(extent(resampling.up_filter), extent(resampling.down_filter), strict=True)
    rows, columns = (
        range(wanted.start * down - before, (wanted.stop - 1) * down + sum(counts) - 1 - before)
        for before, counts in zip((top, left), taps, strict=True)
    )
    convolved = _clip(
        -(-min(rows.start, columns.start) // up),
        -(-max(rows.stop, columns.stop) // up),
        spec.in_size + spread,
    )
    source = _clip(convolved.start - spread, convolved.stop, spec.in_size)
    padding = max(source.start + spread - convolved.start, convolved.stop - source.stop)

    start, stop = (source.start + spread - padding) * up, (source.stop + padding) * up
    moved = (start - columns.start, columns.stop - stop, start - rows.start, rows.stop - stop)
    return Window(source, padding, replace(resampling, padding=moved))


def _clip(start: int, stop: int, size: int) -> slice:
    """Never empty."""
    start = min(max(start, 0), size - 1)
    return slice(start, max(min(stop, size), start + 1))
