"""`fedglad sweep`."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from fedglad.cli.console import Console, stopping_gently
from fedglad.cli.options import DistillCommand, plugin_option, setting_flag
from fedglad.config.base import named_code
from fedglad.config.distill import DistillSettings
from fedglad.config.files import read_config
from fedglad.config.presets import PRESETS
from fedglad.core.errors import RunError
from fedglad.sweeps import grid

_WITHOUT_MEANING = ("logdir", "engine", "keys")
"""Every cell runs on this machine, in the sweep's folder."""


def _setting_flags(command: Callable[..., None]) -> Callable[..., None]:
    for name, field in reversed(grid.FIELDS.items()):
        if name not in _WITHOUT_MEANING:
            setting_flag(name, field, DistillSettings.conditional_defaults, repeats=True)(command)
    return command


@click.command(cls=DistillCommand)
@click.option(
    "--config",
    type=click.Path(path_type=Path),
    metavar="FILE.toml",
    help="Settings from a file, in which a list is an axis. Flags override it.",
)
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    default="runs/sweep",
    show_default=True,
    metavar="DIR",
    help="Where the cells, tables and plots go.",
)
@click.option(
    "--parallel",
    type=click.IntRange(1, 1024),
    metavar="N",
    help="Cells that run at once.  [default: one on each GPU, or on each core if memory allows]",
)
@click.option(
    "--columns",
    metavar="AXIS",
    help="The axis along which the last tables compare methods.  [default: the first other than --method]",
)
@click.option("--dry-run", is_flag=True, help="Check and list the cells, and stop.")
@click.option("--preset", multiple=True, metavar="NAME", help=f"Start from one of: {', '.join(PRESETS)}.")
@_setting_flags
@plugin_option
def sweep(
    config: Path | None,
    out: Path,
    parallel: int | None,
    columns: str | None,
    dry_run: bool,
    plugins: tuple[str, ...],
    **flags: Any,
) -> None:
    """Run `fedglad distill` over a grid, and write tables and plots.

    A flag with several values is an axis, except that --device lists the devices to share. Seeds are
    averaged. The same command again runs only the cells that have not finished.

    \b
      fedglad sweep --beta 0.1 0.5 --method fedglad fedavg --seed 0 1 2
    """
    given = grid.flag_choices(flags)
    choices = grid.override(
        grid.file_choices(DistillSettings.migrated(read_config(config))) if config else {}, given
    )
    devices = choices.pop("device", [])
    points = grid.points(choices, [*plugins, *named_code(given)])

    from fedglad.sweeps.cells import checked_cells
    from fedglad.sweeps.folder import SweepFolder
    from fedglad.sweeps.paper import column_axis
    from fedglad.sweeps.sweep import run_sweep
    from fedglad.sweeps.workers import choose_slots

    folder = SweepFolder(out)
    slots = choose_slots(devices, parallel, len(points))
    with Console() as console, stopping_gently():
        cells = checked_cells(points, console)
        columns = column_axis(cells[0].coordinates, columns)
        finished = [folder.summary(cell) is not None for cell in cells]
        shares = ", ".join(f"{n} on {name}" for name, n in Counter(slot.device for slot in slots).items())
        click.echo(f"Cells: {len(cells)}, of which finished: {sum(finished)}. At a time: {shares}.")
        if dry_run:
            for cell, done in zip(cells, finished, strict=True):
                click.echo(f"{'finished' if done else 'to run':<10}{cell.label}")
            return
        outcome = run_sweep(choices, cells, slots, folder, console, columns)
    click.echo("\n" + "\n".join(table.text() for table in outcome.tables))
    click.echo("\n".join(f"Wrote {path}" for path in outcome.files))
    if outcome.interrupted:
        raise RunError("Interrupted. The same command goes on from here.")
    if outcome.failed:
        raise RunError(
            f"{outcome.failed} of {len(cells)} cells failed; {outcome.files[0]} says why. "
            "The same command tries them again."
        )
