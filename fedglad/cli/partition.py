"""`fedglad partition`: show how data divides among clients."""

from collections.abc import Sequence
from pathlib import Path

import click

from fedglad.cli.console import Console
from fedglad.cli.options import GroupedCommand, settings_options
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
@settings_options(DataSettings)
def partition(settings: DataSettings, out: Path) -> None:
    """Divide a dataset among clients, and show who holds what."""
    from fedglad.data import partition as division
    from fedglad.data.loading import load_dataset

    division.check_destinations(out)
    with Console() as console:
        dataset = load_dataset(settings, console)
        clients = division.partition(dataset, settings, console)
    counts = division.class_counts(dataset.train.labels, clients, dataset.classes)
    picture = division.save_partition(out, dataset, clients, settings, division.KIND)
    click.echo(f"{dataset.name}: {len(dataset.train):,} training images among {len(clients):,} clients\n")
    click.echo(_table(counts.tolist(), dataset.classes))
    click.echo(f"\nWrote {out} and {picture}")


def _table(counts: list[list[int]], classes: Sequence[str]) -> str:
    """Columns are headed by label, with the names below, so that ten classes fit a terminal."""
    body = [*counts, [sum(column) for column in zip(*counts, strict=True)]]
    heads = [*range(len(counts)), "all"]
    rows: list[list[object]] = [["client", *range(len(classes)), "all"]]
    rows += [[head, *row, sum(row)] for head, row in zip(heads, body, strict=True)]
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    lines = ["  ".join(f"{cell:>{width}}" for cell, width in zip(row, widths, strict=True)) for row in rows]
    legend = (f"{label} {printable(name)}" for label, name in enumerate(classes))
    return "\n".join([*lines, "", f"Classes: {', '.join(legend)}"])
