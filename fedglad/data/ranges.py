"""Which stored values are black and white, judged for each part of the data and then compared."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from fedglad.core.errors import InputError
from fedglad.data.source import UnreadableImage

Window = tuple[float, float]

BYTES: Window = (0, 255)
OVERSHOOT = 0.1
"""Resampled values pass the ends of their range by up to this share of it."""
MOST_UNEVEN, MOST_UNEVEN_IF_STATED = 3.9, 100
"""How many times one part's values may exceed another's before they cannot be on one scale."""
_NEARLY_ALL = 0.9


@dataclass
class ValueRange:
    """What has been seen of one part's values."""

    title: str
    low: float = math.inf
    highs: list[float] = field(default_factory=list)
    """The greatest value of each image that is not bytes."""
    highest_byte: int = 0
    two_tone: bool = False
    """Whether an image of bytes has 0 and 1, and nothing else."""

    def update(self, pixels: np.ndarray) -> None:
        low, high = float(pixels.min()), float(pixels.max())
        if not math.isfinite(high - low):
            raise UnreadableImage("it holds NaN or infinite values")
        if pixels.dtype == np.uint8:
            self.highest_byte = max(self.highest_byte, int(high))
            self.two_tone |= (low, high) == (0, 1)
        else:
            self.low = min(self.low, low)
            self.highs.append(high)

    @property
    def deep(self) -> bool:
        return bool(self.highs)

    @property
    def binary(self) -> bool:
        return not self.deep and self.two_tone and self.highest_byte == 1

    @property
    def magnitude(self) -> float:
        return max(*self.highs, -self.low) if self.deep else self.highest_byte

    def __str__(self) -> str:
        low, high = (self.low, max(self.highs)) if self.deep else (0, self.highest_byte)
        return f"{self.title} has values from {low:.4g} to {high:.6g}"


def choose_windows(parts: Sequence[ValueRange], stated: Window | None) -> list[Window]:
    """Each part's black and white. Parts on one scale share them, so that brightness stays comparable."""
    deep = [part for part in parts if part.deep]
    if stated is not None:
        return [stated if part.deep or part.binary or not deep else BYTES for part in parts]
    small, large = ([part for part in deep if _is_small(part) == wanted] for wanted in (True, False))
    signed = any(part.low <= -OVERSHOOT for part in small)
    beside_others = bool(small) or any(part.highest_byte > 1 for part in parts if not part.deep)
    windows = {True: (-1 if signed else 0, 1), False: _customary(large, 255 if beside_others else 1)}
    return [windows[_is_small(x)] if x.deep else (0, 1) if x.binary else BYTES for x in parts]


def check_ranges(parts: Sequence[ValueRange], stated: Window | None) -> None:
    """Refuse values that `choose_windows` would leave on different scales."""
    deep = [part for part in parts if part.deep and part.magnitude > 0]
    for part in deep:
        _check_alone(part, stated)
    if stated is not None:
        windowed = [x for x in parts if x.binary or (x.highest_byte > 1 and not deep)]
        _check_even(deep + windowed, MOST_UNEVEN_IF_STATED, "so no --window suits both. Store them alike.")
        return
    remedy = "so they may be on different scales. Store them alike or, if they are, give --window LOW HIGH."
    small, large = ([part for part in deep if _is_small(part) == wanted] for wanted in (True, False))
    _check_even(large, MOST_UNEVEN, remedy)
    for alike in (small, large):
        negative = [part for part in alike if part.low <= -OVERSHOOT * max(1, part.magnitude)]
        if negative and (positive := [part for part in alike if part.low >= 0]):
            raise InputError(f"{negative[0]}, and {positive[0]}, {remedy}")
    if small and large and min(part.magnitude for part in large) < 16:
        raise InputError(f"{small[0]}, and {large[0]}, {remedy}")


def _check_alone(part: ValueRange, stated: Window | None) -> None:
    """A few stray values, or sites that were joined unscaled, would darken all the other images."""
    highs = np.array(part.highs)
    small, large = highs[(highs > OVERSHOOT) & (highs < 1 + OVERSHOOT)], highs[highs >= 1 + OVERSHOOT]
    if not (len(small) and len(large)):
        return
    if large.min() > 16 and (stated is None or len(large) > (1 - _NEARLY_ALL) * len(highs) < len(small)):
        remedy = "Store them alike" + (" or, if they are, give --window LOW HIGH." if stated is None else ".")
    elif stated is None and len(small) >= _NEARLY_ALL * len(highs):
        remedy = "If those are stray values, give --window 0 1."
    else:
        return
    raise InputError(
        f"{part.title} has {len(small):,} images with values up to 1, and {len(large):,} with values up to "
        f"{large.max():.6g}. {remedy}"
    )


def _check_even(parts: Sequence[ValueRange], ratio: float, remedy: str) -> None:
    ranked = sorted(parts, key=lambda part: part.magnitude)
    if ranked and ranked[-1].magnitude > ratio * ranked[0].magnitude:
        raise InputError(f"{ranked[0]}, and {ranked[-1]}, {remedy}")


def _is_small(part: ValueRange) -> bool:
    return part.magnitude < 1 + OVERSHOOT


def _customary(parts: Sequence[ValueRange], at_least: int) -> Window:
    """0 to 2ⁿ − 1 for the smallest n that fits or, with negative values, the least to the greatest."""
    low = min((part.low for part in parts), default=0)
    high = max((high for part in parts for high in part.highs), default=0)
    if low > -OVERSHOOT * 255 and 127 < high < (1 + OVERSHOOT) * 255:
        return BYTES
    if (low > -0.5 and high > 2) or low >= 0:  # rounding may leave a value just outside
        return 0, max(2 ** max(round(high), 2).bit_length() - 1, at_least)
    return low, max(high, low + 1)
