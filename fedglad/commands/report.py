"""`fedglad.report`."""

from pathlib import Path

from fedglad.core.files import PathLike, as_path, check_destination, write_text
from fedglad.events import Listener, ignore
from fedglad.runs.folder import RunFolder
from fedglad.runs.report.page import KIND, render
from fedglad.runs.report.records import RunRecord, find_runs


def report(
    run: PathLike,
    *others: PathLike,
    out: PathLike | None = None,
    dry_run: bool = False,
    listener: Listener = ignore,
) -> Path:
    """Run `fedglad report` on results, runs' folders or folders of runs. Returns the page.

    A dry run checks the same, and writes nothing.
    """
    paths = list(map(as_path, (run, *others)))
    found, usual = find_runs(paths, listener), Path() if others else paths[0]
    page = usual if out is None else as_path(out)
    page = RunFolder(page).report if page.is_dir() else page
    check_destination(page, KIND)
    records = [RunRecord.read(path, name) for name, path in found.items()]
    if not dry_run:
        write_text(page, render(records, listener))
    return page
