"""A sweep's results, with the repeats of each experiment gathered in one row."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fedglad.runs.report import comparison
from fedglad.sweeps.cells import SEEDS, Cell

GLOBAL = "global_accuracy"


@dataclass(frozen=True)
class Spread:
    mean: float
    std: float | None
    """The sample deviation. One run has none."""
    count: int
    largest: float

    @staticmethod
    def of(values: Sequence[float]) -> "Spread":
        deviation = statistics.stdev(values) if values[1:] else None
        return Spread(statistics.mean(values), deviation, len(values), max(values))


@dataclass(frozen=True)
class Row:
    coordinates: dict[str, Any]
    planned: int
    finished: int
    figures: dict[str, Spread]
    caveats: dict[str, str]
    """Each way in which it is no fair match for the other rows."""
    summary: dict[str, Any] | None
    """That of its first finished run."""


def figures(summary: dict[str, Any]) -> dict[str, float]:
    """A run's numbers by name. Its time is that of the rounds, without the final evaluation."""
    seconds = summary["seconds"]["rounds"]
    return comparison.figures(summary) | ({"seconds": seconds} if seconds else {})


def gather(results: Sequence[tuple[Cell, dict[str, Any] | None]]) -> list[Row]:
    """Rows from each cell's summary, which is None if it has not finished."""
    experiments: dict[str, tuple[dict[str, Any], list[dict[str, Any] | None]]] = {}
    for cell, summary in results:
        coordinates = {name: value for name, value in cell.coordinates.items() if name not in SEEDS}
        experiments.setdefault(repr(coordinates), (coordinates, []))[1].append(summary)
    finished = [[summary for summary in summaries if summary] for _, summaries in experiments.values()]
    caveats = iter(comparison.differences([summaries[0] for summaries in finished if summaries]))
    rows = []
    for (coordinates, planned), summaries in zip(experiments.values(), finished, strict=True):
        runs = [figures(summary) for summary in summaries]
        names = dict.fromkeys(name for run in runs for name in run)
        spreads = {name: Spread.of([run[name] for run in runs if name in run]) for name in names}
        own, first = (next(caveats), summaries[0]) if runs else ({}, None)
        rows.append(Row(coordinates, len(planned), len(runs), spreads, own, first))
    return rows


def figure_names(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row.figures))


def architectures(rows: Sequence[Row]) -> list[str]:
    return [name.removesuffix("/synthetic") for name in figure_names(rows) if name.endswith("/synthetic")]
