"""Which figures go into a sweep's tables."""

from collections.abc import Callable, Collection, Sequence

from fedglad.core.errors import InputError
from fedglad.evaluation.sites import COLUMNS
from fedglad.evaluation.tables import SETS, at_most, percent
from fedglad.runs.report.comparison import differences
from fedglad.sweeps.cells import SEEDS
from fedglad.sweeps.labels import METHOD_AXES, heading, in_words, show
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


def column_axis(axes: Collection[str], chosen: str | None) -> str | None:
    """The axis whose values are the columns. By default the first that methods are compared along, if any."""
    names = {heading(name): name for name in axes if name not in SEEDS}
    if chosen is None:
        others = (name for name in names.values() if name not in METHOD_AXES)
        return next(others, None) if any(name in names for name in METHOD_AXES) else None
    if (name := names.get(heading(chosen.lstrip("-").replace("-", "_")))) is None:
        remedy = f"Choose from: {', '.join(names)}" if names else "Leave it out"
        raise InputError(f"--columns {chosen} is not an axis of this sweep. {remedy}.")
    return name


def paper_tables(rows: Sequence[Row], axis: str) -> list[Table]:
    """Methods as rows, one axis as columns, and the best in bold: for the global model, and for each set."""
    trained = {GLOBAL: "the global model"}
    trained |= {f"{model}/synthetic": f"{model} trained on the set" for model in architectures(rows)}
    present = {name: [row for row in rows if name in row.figures] for name in trained}
    return [_paper_table(present[name], axis, name, trained[name]) for name in trained if present[name]]


def _paper_table(rows: list[Row], axis: str, figure: str, trained: str) -> Table:
    columns: dict[str, dict[str, Row]] = {}
    for row in rows:
        method = in_words({name: value for name, value in row.coordinates.items() if name != axis})
        columns.setdefault(in_words({axis: row.coordinates[axis]}) or ABSENT, {})[method] = row
    methods = list(dict.fromkeys(method for column in columns.values() for method in column))
    cells = [[method, *[ABSENT] * len(columns)] for method in methods]
    bold, marks = set(), dict[str, str]()
    for place, column in enumerate(columns.values(), start=1):
        best = max(row.figures[figure].mean for row in column.values())
        caveats = differences([row.summary for row in column.values() if row.summary])
        for (method, row), unlike in zip(column.items(), caveats, strict=True):
            line, spread = methods.index(method), row.figures[figure]
            notes = [f"Not comparable with its column: {'; '.join(unlike.values())}."] * bool(unlike)
            notes += [f"From {spread.count} of {row.planned} runs."] * (spread.count < row.planned)
            references = [marks.setdefault(note, f"({len(marks) + 1})") for note in notes]
            cells[line][place] = " ".join([percent(spread.mean, spread.std), *references])
            if len(column) > 1 and percent(spread.mean) == percent(best):
                bold.add((line, place))
    caption = f"Test accuracy in % of {trained}: mean ± standard deviation, with each column's best marked"
    return Table(caption, ["Method", *columns], cells, 1, [f"{x} {note}" for note, x in marks.items()], bold)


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
