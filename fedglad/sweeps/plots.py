"""Accuracy against each axis of a sweep, with a line for each combination of the others."""

import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from fedglad.core.files import PNG_KIND, atomic_path, is_kind
from fedglad.sweeps.folder import slug
from fedglad.sweeps.labels import UNSET, heading, in_words, show, title
from fedglad.sweeps.rows import GLOBAL, Row, architectures

_PREFIX = "accuracy-by-"
_KIND = "fedglad sweep"
_METADATA = {"png": {PNG_KIND: _KIND}, "pdf": {"Creator": _KIND}}
_MARKERS = "osD^vPX"
_COLOURS = 10
_CONTROL: dict[str, Any] = {"fillstyle": "none", "alpha": 0.55}
_LONGEST_LABEL = 60
_PANELS_ACROSS = 3
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
}


def save_plots(rows: Sequence[Row], folder: Path) -> list[Path]:
    """A PNG and a PDF for each axis. Those of an earlier grid are removed, as they would mislead."""
    for old in folder.glob(f"{_PREFIX}*.png"):
        if is_kind(old, _KIND):
            old.with_suffix(".pdf").unlink(missing_ok=True)
            old.unlink()
    paths = []
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        for axis in rows[0].coordinates:
            shown = [row for row in rows if row.figures and row.coordinates[axis] is not None]
            if len({show(row.coordinates[axis]) for row in shown}) < 2:
                continue
            figure = draw(shown, axis)
            for suffix, metadata in _METADATA.items():
                paths.append(folder / f"{_PREFIX}{slug(heading(axis))}.{suffix}")
                with atomic_path(paths[-1]) as scratch:
                    figure.savefig(scratch, format=suffix, dpi=150, bbox_inches="tight", metadata=metadata)
    return paths


def draw(rows: Sequence[Row], axis: str) -> Figure:
    """A panel for the global model, and one for each architecture that was trained on the sets."""
    series: dict[str, list[Row]] = {}
    for row in rows:
        others = in_words({name: value for name, value in row.coordinates.items() if name != axis})
        series.setdefault(others, []).append(row)
    panels = {"Global model": (GLOBAL, "")} | {
        f"{model}, trained on the set": (f"{model}/synthetic", f"{model}/random_real")
        for model in architectures(rows)
    }
    across = min(len(panels), _PANELS_ACROSS)
    down = math.ceil(len(panels) / across)
    figure = Figure(figsize=(3.6 * across, 2.9 * down), layout="constrained")
    figure.supylabel("test accuracy (%)", fontsize="medium")
    for number, (panel, (name, control)) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(down, across, number, title=_short(panel))
        places, ordered = _mark_axis(axes, axis, [row.coordinates[axis] for row in rows])
        for index, members in enumerate(series.values()):
            # Categories have no order to join, and their series stand side by side.
            shift = 0 if ordered else 0.5 * ((index + 0.5) / len(series) - 0.5)
            points = [(places[show(row.coordinates[axis])] + shift, row) for row in members]
            _line(axes, points, name, linestyle="-" if ordered else "", **_look(index))
            _line(axes, points, control, linestyle=":" if ordered else "", **_look(index), **_CONTROL)
    _legend(figure, rows, list(series))
    return figure


def _mark_axis(axes: Axes, axis: str, values: list[Any]) -> tuple[dict[str, float], bool]:
    """Each value's place, and whether the values have an order. "none" follows the numbers, as ε = ∞ does."""
    numbers = sorted({value for value in values if type(value) in (int, float)})
    ordered = all(type(value) in (int, float) or value == UNSET for value in values)
    places: dict[str, float]
    if ordered and UNSET not in values:
        places = {show(value): value for value in numbers}
        if numbers[0] > 0 and numbers[-1] >= 10 * numbers[0]:
            axes.set_xscale("log")
            axes.minorticks_off()
    else:
        labels = dict.fromkeys(map(show, [*numbers, UNSET] if ordered else values))
        places = {label: index for index, label in enumerate(labels)}
        axes.set_xlim(-0.5, len(places) - 0.5)
    slant: dict[str, Any] = {"rotation": 25, "ha": "right"} if len("".join(places)) > 30 else {}
    axes.set_xticks(list(places.values()), [_short(label) for label in places], **slant)
    axes.set_xlabel(title(axis))
    axes.grid(axis="y", alpha=0.3)
    return places, ordered


def _line(axes: Axes, points: list[tuple[float, Row]], name: str, **look: Any) -> None:
    known = [(x, row.figures[name]) for x, row in sorted(points, key=lambda p: p[0]) if name in row.figures]
    means = [100 * spread.mean for _, spread in known]
    errors = [math.nan if spread.std is None else 100 * spread.std for _, spread in known]
    if known:
        axes.errorbar([x for x, _ in known], means, errors, capsize=2, elinewidth=0.8, **look)


def _look(index: int) -> dict[str, Any]:
    return {"color": f"C{index % _COLOURS}", "marker": _MARKERS[index % len(_MARKERS)], "ms": 5}


def _legend(figure: Figure, rows: Sequence[Row], labels: list[str]) -> None:
    entries = [(_short(label), _look(index)) for index, label in enumerate(labels) if label]
    if any(name.endswith("/random_real") for row in rows for name in row.figures):
        entries.append(("random real images", _look(0) | _CONTROL | {"color": "black", "ls": ":"}))
    remarks = ["Bars: standard deviation over seeds."] * any(row.finished > 1 for row in rows)
    remarks += ["Recipes or budgets differ:\nsee the table's notes."] * any(row.caveats for row in rows)
    entries += [(remark, {"ls": ""}) for remark in remarks]
    if entries:
        handles = [Line2D([], [], **look) for _, look in entries]
        figure.legend(
            handles, [text for text, _ in entries], loc="upper left", bbox_to_anchor=(1, 1), frameon=False
        )


def _short(label: str) -> str:
    """Long values are mostly paths, which differ at their ends."""
    return label if len(label) <= _LONGEST_LABEL else "…" + label[1 - _LONGEST_LABEL :]
