"""Run the cells that are not finished, and write what is known."""

from collections.abc import Sequence
from contextlib import closing

from fedglad.config.files import write_values
from fedglad.core.errors import RunError
from fedglad.core.files import write_csv, write_text
from fedglad.data.readers.python import PythonData
from fedglad.events import Listener, Notice, Progress
from fedglad.runs.result import Result
from fedglad.runs.runner import resumable
from fedglad.sweeps.cells import Cell
from fedglad.sweeps.folder import SweepFolder
from fedglad.sweeps.grid import Choices, file_content
from fedglad.sweeps.labels import heading
from fedglad.sweeps.paper import paper_tables
from fedglad.sweeps.plots import save_plots
from fedglad.sweeps.rows import figures, gather
from fedglad.sweeps.tables import all_figures, csv_value, reading_tables
from fedglad.sweeps.workers import Slot, run_cells


def run_sweep(
    choices: Choices,
    cells: Sequence[Cell],
    slots: Sequence[Slot],
    folder: SweepFolder,
    listener: Listener,
    columns: str | None,
    data: PythonData | None,
) -> Result:
    """After Ctrl-C too, the tables and plots hold every cell that has finished.

    `columns` is the axis of the tables that compare methods, as `column_axis` gives it.
    """
    failures: dict[str, str] = {}
    interrupted = False
    with resumable(folder.path, "give the same command again", listener), folder.claimed():
        write_values(folder.grid, file_content(choices))
        pending = [cell for cell in cells if folder.summary(cell) is None]
        try:
            if pending:
                listener(Progress("Cells", 0, len(pending), "cell"))
            with closing(run_cells(pending, slots, folder, data)) as endings:
                for done, (cell, reason) in enumerate(endings, start=1):
                    if reason is not None:
                        failures[cell.key] = reason
                        listener(Notice(f"Failed: {cell.label}. {reason}\n  Log: {folder.log(cell)}"))
                    listener(Progress("Cells", done, len(pending), "cell"))
        except KeyboardInterrupt:
            interrupted = True
        result = _write(cells, failures, folder, columns)
        if interrupted or failures:
            listener(Notice(result.summary["text"]))
        if interrupted:
            raise KeyboardInterrupt
    if failures:
        raise RunError(
            f"{len(failures)} of {len(cells)} cells failed; {result.files[0]} says why. "
            "The same command tries them again."
        )
    return result


def _write(
    cells: Sequence[Cell], failures: dict[str, str], folder: SweepFolder, columns: str | None
) -> Result:
    results = [(cell, folder.summary(cell)) for cell in cells]
    runs = [figures(summary) if summary else {} for _, summary in results]
    names = list(dict.fromkeys(name for run in runs for name in run))
    listing: list[list[object]] = [[*map(heading, cells[0].coordinates), "status", *names, "folder", "error"]]
    for cell, run in zip(cells, runs, strict=True):
        status = "finished" if run else "failed" if cell.key in failures else "unfinished"
        place = folder.run(cell).relative_to(folder.path).as_posix()
        coordinates = map(csv_value, cell.coordinates.values())
        listing.append([*coordinates, status, *map(run.get, names), place, failures.get(cell.key)])

    rows = gather(results)
    tables = reading_tables(rows) + (paper_tables(rows, columns) if columns else [])
    files = [folder.path / name for name in ("runs.csv", "results.csv", "results.md", "results.tex")]
    write_csv(files[0], listing)
    write_csv(files[1], all_figures(rows))
    write_text(files[2], "\n".join(table.markdown() for table in tables))
    write_text(files[3], "\n".join(table.latex() for table in tables))
    records = {
        name: [dict(zip(map(str, names), row, strict=True)) for row in body]
        for name, (names, *body) in {"runs": listing, "results": all_figures(rows)}.items()
    }
    text = "\n".join(table.text() for table in tables)
    return Result({"text": text}, folder.path, tables=records, files=files + save_plots(rows, folder.path))
