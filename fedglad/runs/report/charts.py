"""The geometry of line charts. A template draws them as SVG, so their text stays text and takes the theme."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

WIDTH, HEIGHT = 480, 280
LEFT, RIGHT, TOP, BOTTOM = 58, 462, 12, 236
MOST_INTERVALS = 6


@dataclass(frozen=True)
class Curve:
    label: str
    points: Sequence[tuple[float, float]]
    colour: int
    """A place in the style sheet's palette."""
    dashed: bool = False


@dataclass(frozen=True)
class Axis:
    title: str
    ticks: list[float]
    """The first and the last are its ends."""
    start: float
    end: float
    """Where on the canvas those lie."""
    logarithmic: bool = False

    def place(self, value: float) -> float:
        scale = math.log if self.logarithmic else float
        low, high = scale(self.ticks[0]), scale(self.ticks[-1])
        return round(self.start + (self.end - self.start) * (scale(value) - low) / (high - low), 1)


@dataclass(frozen=True)
class Chart:
    x: Axis
    y: Axis
    curves: Sequence[Curve]
    size: tuple[int, int] = (WIDTH, HEIGHT)


def line_chart(
    curves: Sequence[Curve], x_title: str, y_title: str, *, whole_x: bool = False, log_x: bool = False
) -> Chart:
    xs, ys = zip(*(point for curve in curves for point in curve.points), strict=True)
    x_ticks = decades(min(xs), max(xs)) if log_x else round_ticks(0, max(xs), smallest_step=int(whole_x))
    x, y = (
        Axis(x_title, x_ticks, LEFT, RIGHT, log_x),
        Axis(y_title, round_ticks(min(ys), max(ys)), BOTTOM, TOP),
    )
    return Chart(x, y, curves)


def round_ticks(low: float, high: float, smallest_step: float = 0) -> list[float]:
    """Multiples of 1, 2 or 5 times a power of ten, from at most `low` to at least `high`."""
    if math.isclose(low, high):
        low, high = 0, high or 1
    rough = max((high - low) / MOST_INTERVALS, smallest_step)
    power = 10 ** math.floor(math.log10(rough))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
    first, last = math.floor(round(low / step, 9)), math.ceil(round(high / step, 9))
    return [place * step for place in range(first, max(last, first + 1) + 1)]


def decades(low: float, high: float) -> list[float]:
    return [10.0**power for power in range(math.floor(math.log10(low)), math.floor(math.log10(high)) + 2)]
