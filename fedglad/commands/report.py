"""`fedglad.report`."""

from pathlib import Path

from fedglad.core.files import PathLike, as_path
from fedglad.events import Listener, ignore
from fedglad.runs.report.page import write_report


def report(
    run: PathLike, *others: PathLike, out: PathLike | None = None, listener: Listener = ignore
) -> Path:
    """Run `fedglad report` on results, runs' folders or folders of runs. Returns the page."""
    return write_report(list(map(as_path, (run, *others))), None if out is None else as_path(out), listener)
