"""`fedglad report`."""

from pathlib import Path

import click

import fedglad
from fedglad.cli.console import Console


@click.command(short_help="Write a run's report, or compare several runs.")
@click.argument("runs", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    metavar="FILE.html",
    help="Where to write.  [default: report.html in the one folder given, or else here]",
)
def report(runs: tuple[Path, ...], out: Path | None) -> None:
    """Write a run's report again, or compare several runs on one self-contained page.

    Each of RUNS is a run's folder, or a folder that holds runs, such as a sweep's.
    """
    with Console() as console:
        click.echo(f"Wrote {fedglad.report(*runs, out=out, listener=console)}")
