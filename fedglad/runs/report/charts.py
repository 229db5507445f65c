"""Line charts as SVG that lies within the page. Names go in the page's own legend, and never in here."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

COLOURS = ("#3578d4", "#df7a12", "#1f9e6e", "#cc4f8f", "#8a63d2", "#2aaed1", "#a39019", "#7b8696")
"""Each shows on a light page and on a dark one."""
MOST_MARKED_POINTS = 40

_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",  # text stays text, and takes the page's colour
    "svg.hashsalt": "fedglad",  # the same run gives the same bytes
    "font.size": 9,
    "axes.edgecolor": "#8888",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "xtick.color": "#8888",
    "ytick.color": "#8888",
    "xtick.labelcolor": "black",
    "ytick.labelcolor": "black",
}
_MARGINS = {"left": 0.13, "right": 0.97, "bottom": 0.16, "top": 0.95}
_NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))


@dataclass(frozen=True)
class Curve:
    label: str
    points: Sequence[tuple[float, float]]
    colour: str
    dashed: bool = False


@dataclass(frozen=True)
class Chart:
    curves: Sequence[Curve]
    x_title: str
    y_title: str
    whole_x: bool = False
    log_x: bool = False

    def svg(self) -> str:
        import matplotlib.style  # slow to import, and --dry-run draws nothing
        from matplotlib.figure import Figure

        with matplotlib.style.context(["default", _STYLE]):
            figure = Figure(figsize=(5, 2.9))
            axes = figure.subplots(gridspec_kw=_MARGINS)
            for curve in self.curves:
                marker = "o" * (len(curve.points) <= MOST_MARKED_POINTS)
                line = "--" if curve.dashed else "-"
                axes.plot(*zip(*curve.points, strict=True), marker + line, color=curve.colour, markersize=4)
            axes.set(xlabel=self.x_title, ylabel=self.y_title, xscale="log" if self.log_x else "linear")
            axes.grid(axis="y", color="#8883")
            if not self.log_x:
                axes.set_xlim(0, 1.04 * axes.dataLim.x1 or 1)
                axes.locator_params("x", integer=self.whole_x, nbins=7)
            figure.savefig(text := io.StringIO(), format="svg", transparent=True, metadata=_NO_METADATA)
        return "<svg" + text.getvalue().partition("<svg")[2]
