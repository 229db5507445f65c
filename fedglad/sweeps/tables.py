"""Which figures go into a sweep's tables."""

from collections.abc import Callable, Sequence
from dataclasses import astuple

from fedglad.evaluation.tables import SETS, percent
from fedglad.sweeps.cells import heading, show
from fedglad.sweeps.markup import Table
from fedglad.sweeps.rows import GLOBAL, Row, Spread, architectures, figure_names

ABSENT = "–"
_PRIVACY_NOTE = "ε is that of one run: together, runs on the same data spend more. Times are not protected."


def _accuracy(spread: Spread) -> str:
    return percent(spread.mean, spread.std)


def _amount(value: float) -> str:
    """With at least two significant digits."""
    return f"{value:,.0f}" if value >= 9.95 else f"{value:#.2g}"


_OVERVIEW: dict[str, tuple[str, Callable[[Spread], str]]] = {
    GLOBAL: ("Global model", _accuracy),
    "synthetic_images": ("Images", lambda spread: f"{spread.mean:,.0f}"),
    "rounds": ("Rounds", lambda spread: f"{spread.mean:,.0f}"),
    "upload_bytes": ("Upload (MB)", lambda spread: _amount(spread.mean / 1e6)),
    "seconds": ("Time (s)", lambda spread: _amount(spread.mean)),
    "epsilon": ("ε spent", lambda spread: f"{spread.mean:.2f}"),
}


def reading_tables(rows: Sequence[Row]) -> list[Table]:
    """The federation's figures and, if sets were evaluated, each architecture's beside the controls."""
    notes = list(dict.fromkeys(_caveat(row) for row in rows if row.caveats))
    axes = [heading(name) for name in rows[0].coordinates]
    footnotes = [f"({number}) Not comparable: {note}" for number, note in enumerate(notes, start=1)]
    footnotes += [_PRIVACY_NOTE] * ("epsilon" in figure_names(rows))

    def place(row: Row) -> list[str]:
        return [show(value) or ABSENT for value in row.coordinates.values()]

    def ending(row: Row) -> list[str]:
        runs = str(row.finished) if row.finished == row.planned else f"{row.finished} of {row.planned}"
        return [runs] + [f"({notes.index(_caveat(row)) + 1})" if row.caveats else ""] * bool(notes)

    def cell(row: Row, name: str, style: Callable[[Spread], str] = _accuracy) -> str:
        return style(row.figures[name]) if name in row.figures else ABSENT

    last = ["Runs"] + ["Note"] * bool(notes)
    shown = {name: _OVERVIEW[name] for name in _OVERVIEW if name in figure_names(rows)}
    if "rounds" in axes:
        shown.pop("rounds", None)
    overview = Table(
        "Test accuracy in % of the global model: mean ± standard deviation over seeds",
        [*axes, *(title for title, _ in shown.values()), *last],
        [place(row) + [cell(row, name, shown[name][1]) for name in shown] + ending(row) for row in rows],
        len(axes),
        footnotes,
    )
    if not (models := architectures(rows)):
        return [overview]
    pool = Table(
        "Test accuracy in % of fresh networks: mean ± standard deviation over seeds",
        [*axes, "Trained on", *models, *last],
        [
            [*place(row), title, *(cell(row, f"{model}/{kind}") for model in models), *ending(row)]
            for row in rows
            for kind, title in SETS.items()
            if any(f"{model}/{kind}" in row.figures for model in models)
        ],
        len(axes) + 1,
        footnotes,
    )
    return [overview, pool]


def all_figures(rows: Sequence[Row]) -> list[list[object]]:
    """For results.csv: every figure's mean, deviation and count, unrounded."""
    names = figure_names(rows)
    statistics = [f"{name}_{statistic}" for name in names for statistic in ("mean", "std", "count")]
    lines: list[list[object]] = [[*map(heading, rows[0].coordinates), "runs", *statistics, "not_comparable"]]
    for row in rows:
        spreads = (astuple(row.figures[name]) if name in row.figures else (None, None, 0) for name in names)
        values = [value for spread in spreads for value in spread]
        lines.append([*map(csv_value, row.coordinates.values()), row.finished, *values, _caveat(row)])
    return lines


def csv_value(value: object) -> object:
    return show(value) if isinstance(value, list) else value


def _caveat(row: Row) -> str:
    return "; ".join(row.caveats.values())
