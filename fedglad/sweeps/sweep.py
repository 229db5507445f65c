"""Run the cells that are not finished, and write what is known."""

import random
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from fedglad.config.files import write_values
from fedglad.core.errors import RunError
from fedglad.core.files import write_csv, write_text
from fedglad.data.readers.python import PythonData
from fedglad.events import Listener, Notice, Progress, ignore
from fedglad.runs.distill.estimate import estimate
from fedglad.runs.distill.plan import make_plan
from fedglad.runs.estimate import Estimate
from fedglad.runs.result import Result
from fedglad.runs.runner import Runner, Summary
from fedglad.sweeps.cells import Cell
from fedglad.sweeps.folder import SweepFolder
from fedglad.sweeps.grid import Choices, file_content
from fedglad.sweeps.labels import heading
from fedglad.sweeps.plots import save_plots
from fedglad.sweeps.rows import figures, gather
from fedglad.sweeps.tables import all_figures, csv_value, paper_tables, reading_tables
from fedglad.sweeps.workers import Slot, run_cells

TIMED_CELLS = 4


@dataclass
class Sweep(Runner):
    """Its checkpoints are its cells' own folders."""

    unit = "cell"

    choices: Choices
    cells: Sequence[Cell]
    slots: Sequence[Slot]
    folder: SweepFolder
    columns: str | None
    """The axis of the tables that compare methods, as `column_axis` gives it."""
    data: PythonData | None
    listener: Listener

    def __post_init__(self) -> None:
        self.length = len(self.cells)

    def introduce(self) -> None:
        shares = ", ".join(f"{n} on {name}" for name, n in Counter(x.device for x in self.slots).items())
        finished = len(self.cells) - len(self._pending())
        self.listener(Notice(f"Cells: {self.length}, of which finished: {finished}. At a time: {shares}."))

    def estimate(self, dry_run: bool = False) -> Estimate | None:
        """Not on a GPU, which this process would then hold throughout. Each cell's log has its own."""
        if not (pending := self._pending()) or any(slot.device != "cpu" for slot in self.slots):
            return None
        sample = random.Random(0).sample(pending, min(len(pending), TIMED_CELLS))
        costs = [estimate(make_plan(x.point.settings(device="cpu"), ignore, self.data)) for x in sample]
        note = f"That is for all {len(pending):,} cells left, from {len(sample)} of them."
        return Estimate(
            {"cells": len(pending) * fmean(sum(cost.seconds.values()) for cost in costs)},
            len(self.slots) * max(cost.memory_bytes for cost in costs),
            len(pending) * fmean(cost.upload_bytes for cost in costs),
            (note,) if len(sample) < len(pending) else (),
        )

    def preview(self) -> Result:
        rows = [{"cell": one.label, "finished": self.folder.summary(one) is not None} for one in self.cells]
        return Result({}, self.folder.path, tables={"cells": rows})

    def claim(self) -> AbstractContextManager[Path]:
        return self.folder.claimed()

    def is_begun(self) -> bool:
        return self.folder.grid.is_file()

    def start(self) -> None:
        write_values(self.folder.grid, file_content(self.choices))

    def resume(self) -> int:
        """The grid may have changed, so it is stored again, and the tables are always made again."""
        self.start()
        return len(self.cells) - len(self._pending())

    def work(self) -> Summary:
        """Returns why each cell failed. After Ctrl-C too, the tables hold every cell that has finished."""
        pending, failures = self._pending(), {}
        if pending:
            self.listener(Progress("Cells", 0, len(pending), "cell"))
        try:
            with closing(run_cells(pending, self.slots, self.folder, self.data)) as endings:
                for done, (cell, reason) in enumerate(endings, start=1):
                    if reason is not None:
                        failures[cell.key] = reason
                        log = self.folder.log(cell)
                        self.listener(Notice(f"Failed: {cell.label}. {reason}\n  Log: {log}"))
                    self.listener(Progress("Cells", done, len(pending), "cell"))
        except KeyboardInterrupt:
            self.listener(Notice(_write(self.cells, failures, self.folder, self.columns).summary["text"]))
            raise
        return failures

    def finish(self, summary: Summary) -> None:
        self.written = _write(self.cells, summary, self.folder, self.columns)
        if summary:
            self.listener(Notice(self.written.summary["text"]))
            raise RunError(
                f"{len(summary)} of {len(self.cells)} cells failed; {self.written.files[0]} says why. "
                "The same command tries them again."
            )

    def result(self) -> Result:
        return self.written

    def _pending(self) -> list[Cell]:
        return [cell for cell in self.cells if self.folder.summary(cell) is None]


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
