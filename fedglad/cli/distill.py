"""`fedglad distill`."""

from contextlib import suppress
from typing import Any

import click

import fedglad
from fedglad.cli import output
from fedglad.cli.console import Console
from fedglad.cli.options import DistillCommand, command_flags, dry_run_option
from fedglad.config.distill import DistillSettings


@click.command(cls=DistillCommand)
@dry_run_option
@command_flags(DistillSettings)
def distill(dry_run: bool, **flags: Any) -> None:
    """Make a few synthetic images that stand in for the data of several clients, and test them.

    The clients train one model together without pooling their images. New networks then learn from the
    synthetic set alone, and are compared with networks that learn from as many real images. The run's folder
    gets the images, the model and report.html.

    \b
    Examples:
      fedglad distill --preset tiny     # a quick trial on bundled data
      fedglad distill --data-path photos/ --ipc 10 --out runs/photos
      fedglad distill --client-dirs a/ b/ --data-path test/ --epsilon 4

    Flags override --config, which overrides --preset.
    """
    from fedglad.runs.distill.launch import RankZeroFailed

    # Were another rank to fail first, torchrun would cut off the message of rank 0, which speaks for the run.
    with Console() as console, suppress(RankZeroFailed):
        result = fedglad.distill(dry_run=dry_run, listener=console, **flags)
        if dry_run and result.summary:
            click.echo(result.summary["config"])
        elif result.files:
            click.echo("\n".join(["", *output.distillation_lines(result.folder)]))
