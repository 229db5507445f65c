"""`fedglad partition`: show how data divides among clients."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
from tabulate import tabulate

import fedglad
from fedglad.cli.console import Console
from fedglad.cli.options import GroupedCommand, command_flags
from fedglad.config.data import DataSettings
from fedglad.evaluation.tables import printable


@click.command(cls=GroupedCommand)
@click.option(
    "--out",
    type=click.Path(dir_okay=False, path_type=Path),
    default="partition.json",
    show_default=True,
    metavar="FILE.json",
    help="Where each client's indices go. A picture is saved beside them.",
)
@command_flags(DataSettings)
def partition(**flags: Any) -> None:
    """Divide a dataset among clients, and show who holds what."""
    with Console() as console:
        result = fedglad.partition(listener=console, **flags)
    name, counts = result.summary["dataset"], result.summary["class_counts"]
    click.echo(f"{name}: {sum(map(sum, counts)):,} training images among {len(counts):,} clients\n")
    click.echo(_table(counts, result.classes, result.summary["sites"]))
    click.echo(f"\nWrote {' and '.join(map(str, result.files))}")


def _table(counts: list[list[int]], classes: Sequence[str], sites: Sequence[str]) -> str:
    """Columns are headed by label, with the names below, so that ten classes fit a terminal."""
    body = [*counts, [sum(column) for column in zip(*counts, strict=True)]]
    heads = [*(map(printable, sites) if sites else range(len(counts))), "all"]
    rows = [[head, *row, sum(row)] for head, row in zip(heads, body, strict=True)]
    table = tabulate(
        rows,
        ["client", *map(str, range(len(classes))), "all"],
        "plain",
        stralign="right",
        disable_numparse=True,
    )
    legend = (f"{label} {printable(name)}" for label, name in enumerate(classes))
    return f"{table}\n\nClasses: {', '.join(legend)}"
