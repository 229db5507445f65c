"""The table that papers print: methods as rows, one axis as columns, and the best in bold."""

from collections.abc import Collection, Sequence

from fedglad.core.errors import InputError
from fedglad.evaluation.tables import percent
from fedglad.runs.report.comparison import differences
from fedglad.sweeps.cells import SEEDS
from fedglad.sweeps.labels import METHOD_AXES, heading, in_words
from fedglad.sweeps.markup import Table
from fedglad.sweeps.rows import GLOBAL, Row, architectures
from fedglad.sweeps.tables import ABSENT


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
    """One for the global model, and one for each architecture that was trained on the sets."""
    subjects = {GLOBAL: "the global model"}
    subjects |= {f"{model}/synthetic": f"{model} trained on the set" for model in architectures(rows)}
    present = {name: [row for row in rows if name in row.figures] for name in subjects}
    return [_table(present[name], axis, name, subjects[name]) for name in subjects if present[name]]


def _table(rows: list[Row], axis: str, figure: str, subject: str) -> Table:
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
    caption = f"Test accuracy in % of {subject}: mean ± standard deviation, with each column's best marked"
    return Table(caption, ["Method", *columns], cells, 1, [f"{x} {note}" for note, x in marks.items()], bold)
