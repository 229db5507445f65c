"""`fedglad contribute`."""

from typing import Any

import click

import fedglad
from fedglad.cli.console import Console
from fedglad.cli.options import GroupedCommand, command_flags
from fedglad.config.silo import ContributeSettings


@click.command(
    cls=GroupedCommand, short_help="Write a site's upload to a file, where there is no connection."
)
@click.option("--dry-run", is_flag=True, help="Check the data, and say if ε is enough for it. Spend nothing.")
@command_flags(ContributeSettings)
def contribute(**flags: Any) -> None:
    """Write sums of this site's features to one file, for `fedglad distill --contributions FILE...`.

    \b
    Examples:
      fedglad contribute --data-path photos/ --backbone timm/resnet18.a1_in1k \\
          --no-privacy --out north.safetensors
      fedglad contribute --data-path photos/ --epsilon 3 --classes cat dog --out north.safetensors

    Writing the same contribution again spends nothing more.
    """
    with Console() as console:
        result = fedglad.contribute(listener=console, **flags)
    privacy, done = result.summary["privacy"], "Wrote" if result.files else "Would write"
    promise = "It has no guarantee: sums can reveal training examples"
    if privacy:
        promise = f"It is private to ε = {privacy['epsilon']:g} at δ = {privacy['delta']:g}"
    click.echo(f"{done} {result.folder}, for the site {result.summary['site']}. {promise}.")
