"""`fedglad sweep`."""

from pathlib import Path
from typing import Any

import click

import fedglad
from fedglad.cli.console import Console
from fedglad.cli.options import DistillCommand, plugin_option, setting_flags
from fedglad.config.distill import DistillSettings
from fedglad.config.presets import PRESETS
from fedglad.sweeps import grid

_WITHOUT_MEANING = ("logdir", "engine", "keys")
"""Every cell runs on this machine, in the sweep's folder."""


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
@setting_flags(DistillSettings, [name for name in grid.FIELDS if name not in _WITHOUT_MEANING], repeats=True)
@plugin_option
def sweep(dry_run: bool, **flags: Any) -> None:
    """Run `fedglad distill` over a grid, and write tables and plots.

    A flag with several values is an axis, except that --device lists the devices to share. Seeds are
    averaged. The same command again runs only the cells that have not finished.

    \b
      fedglad sweep --beta 0.1 0.5 --method fedglad fedavg --seed 0 1 2
    """
    own = {name: flags.pop(name) for name in ("config", "out", "parallel", "columns", "plugins")}
    options = own | grid.file_content(grid.flag_choices(flags))
    with Console() as console:
        result = fedglad.sweep(dry_run=dry_run, listener=console, **options)
    for row in result.tables["cells"] if dry_run else ():
        click.echo(f"{'finished' if row['finished'] else 'to run':<10}{row['cell']}")
    if not dry_run:
        click.echo("\n".join(["", result.summary["text"], *(f"Wrote {path}" for path in result.files)]))
