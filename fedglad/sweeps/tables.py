"""Which figures go into a sweep's tables."""

from collections.abc import Callable, Sequence

from fedglad.evaluation.sites import COLUMNS
from fedglad.evaluation.tables import SETS, at_most, percent
from fedglad.sweeps.labels import heading, show
from fedglad.sweeps.markup import Table
from fedglad.sweeps.rows import GLOBAL, Row, Spread, architectures, figure_names

ABSENT = "–"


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
    "epsilon": ("ε spent", lambda spread: at_most(spread.largest)),
}


def reading_tables(rows: Sequence[Row]) -> list[Table]:
    """The federation's figures and, if sets were evaluated, each architecture's beside the controls."""
    return [_overview(rows), *([_pool(rows)] if architectures(rows) else []), *_sites(rows)]


def _overview(rows: Sequence[Row]) -> Table:
    names = figure_names(rows)
    shown = {name: _OVERVIEW[name] for name in _OVERVIEW if name in names}
    if "rounds" in rows[0].coordinates:
        shown.pop("rounds", None)
    return _table(
        "Test accuracy in % of the global model: mean ± standard deviation over seeds",
        [title for title, _ in shown.values()],
        [(row, [_cell(row, name, style) for name, (_, style) in shown.items()]) for row in rows],
        remarks=[_privacy_note(rows)] if "epsilon" in shown else [],
    )


def _privacy_note(rows: Sequence[Row]) -> str:
    spent = [row.figures["epsilon"] for row in rows if "epsilon" in row.figures]
    if sum(spread.count for spread in spent) < sum(row.finished for row in rows):
        return "ε is the most that one run spent. Some runs were not private, so this table has no guarantee."
    total = at_most(sum(spread.mean * spread.count for spread in spent))
    return f"ε is the most that one run spent. Together they spent at most {total}, at the sum of their δs."


def _pool(rows: Sequence[Row]) -> Table:
    models = architectures(rows)
    return _table(
        "Test accuracy in % of fresh networks: mean ± standard deviation over seeds",
        ["Trained on", *models],
        [
            (row, [title, *(_cell(row, f"{model}/{kind}", _accuracy) for model in models)])
            for row in rows
            for kind, title in SETS.items()
            if any(f"{model}/{kind}" in row.figures for model in models)
        ],
        labels=1,
    )


def _sites(rows: Sequence[Row]) -> list[Table]:
    places = dict.fromkeys(name.rpartition("/")[0] for name in figure_names(rows) if name.startswith("site/"))
    titles = {place: place.removeprefix("site/") for place in places} | {"worst_site": "Worst site"}
    lines = [
        (row, [title, *(_cell(row, f"{place}/{column}_accuracy", _accuracy) for place in titles)])
        for row in rows
        for column, title in COLUMNS.items()
        if f"worst_site/{column}_accuracy" in row.figures
    ]
    caption = "Accuracy in % on each site's own test data: mean ± standard deviation over seeds"
    return [_table(caption, ["Model", *titles.values()], lines, labels=1)] if lines else []


def _table(
    caption: str,
    titles: list[str],
    lines: list[tuple[Row, list[str]]],
    labels: int = 0,
    remarks: Sequence[str] = (),
) -> Table:
    """Each line's cells, between its row's coordinates and its count of runs and footnote."""
    caveats = dict.fromkeys(_caveat(row) for row, _ in lines if row.caveats)
    marks = {caveat: f"({number})" for number, caveat in enumerate(caveats, start=1)}
    axes = [heading(name) for name in lines[0][0].coordinates]
    body = []
    for row, cells in lines:
        place = [show(value) or ABSENT for value in row.coordinates.values()]
        runs = str(row.finished) if row.finished == row.planned else f"{row.finished} of {row.planned}"
        body.append([*place, *cells, runs] + [marks.get(_caveat(row), "")] * bool(marks))
    notes = [f"{mark} Not comparable: {caveat}." for caveat, mark in marks.items()]
    headings = [*axes, *titles, "Runs"] + ["Note"] * bool(marks)
    return Table(caption, headings, body, len(axes) + labels, [*notes, *remarks])


def _cell(row: Row, name: str, style: Callable[[Spread], str]) -> str:
    return style(row.figures[name]) if name in row.figures else ABSENT


def all_figures(rows: Sequence[Row]) -> list[list[object]]:
    """For results.csv: every figure's mean, deviation and count, unrounded."""
    names = figure_names(rows)
    statistics = [f"{name}_{statistic}" for name in names for statistic in ("mean", "std", "count")]
    lines: list[list[object]] = [[*map(heading, rows[0].coordinates), "runs", *statistics, "not_comparable"]]
    for row in rows:
        spreads = map(row.figures.get, names)
        values = [value for x in spreads for value in ((x.mean, x.std, x.count) if x else (None, None, 0))]
        lines.append([*map(csv_value, row.coordinates.values()), row.finished, *values, _caveat(row)])
    return lines


def csv_value(value: object) -> object:
    return show(value) if isinstance(value, list) else value


def _caveat(row: Row) -> str:
    return "; ".join(row.caveats.values())
