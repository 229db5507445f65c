"""`fedglad.sweep`."""

from typing import Any

from fedglad.commands.arguments import Plugins, allowed, split_data
from fedglad.config.distill import DistillSettings
from fedglad.core.errors import InputError
from fedglad.core.files import PathLike, as_path
from fedglad.events import Listener, ignore
from fedglad.runs.result import Result
from fedglad.sweeps import grid
from fedglad.sweeps.cells import checked_cells
from fedglad.sweeps.folder import SweepFolder
from fedglad.sweeps.sweep import Sweep
from fedglad.sweeps.tables import column_axis
from fedglad.sweeps.workers import choose_slots


def sweep(
    *,
    out: PathLike = "runs/sweep",
    config: PathLike | None = None,
    parallel: int | None = None,
    columns: str | None = None,
    plugins: Plugins = (),
    dry_run: bool = False,
    listener: Listener = ignore,
    **options: Any,
) -> Result:
    """Run `fedglad sweep`. A keyword with a list of values is an axis: `sweep(beta=[0.1, 1], seed=[0, 1])`.

    Each cell runs in a process of its own, so a script must call this under `if __name__ == "__main__":`.
    Raises RunError if any cell failed, after writing the tables of the others.
    """
    if parallel is not None and parallel < 1:
        raise InputError(f"parallel cannot be {parallel}. Give 1 or more, or leave it out.")
    given, data = split_data(options)
    choices = grid.override(grid.file_choices(DistillSettings.read(config)), grid.file_choices(given))
    devices = choices.pop("device", [])
    points = grid.points(choices, allowed(plugins, given))
    grid.check_used(points, grid.file_choices(given))
    folder, slots = SweepFolder(as_path(out)), choose_slots(devices, parallel, len(points))
    cells = checked_cells(points, listener, data)
    columns = column_axis(cells[0].coordinates, columns)
    return Sweep(choices, cells, slots, folder, columns, data, listener).run(dry_run)
