"""`fedglad export`."""

from pathlib import Path
from typing import Any

import click

import fedglad
from fedglad.cli.console import Console


def round_number(text: str) -> int | None:
    """The value of --round. None is the best round."""
    try:
        return None if text.strip().lower() == "best" else int(text)
    except ValueError:
        raise ValueError(f"{text!r} is not a round. Give its number, or best.") from None


round_option = click.option(
    "--round", type=round_number, metavar="N|best", help="Of a run, which round's set.  [default: best]"
)
client_option = click.option(
    "--client",
    type=int,
    metavar="K",
    help="Of a run, only the images that this client sent. Clients count from 0.",
)


@click.command(short_help="Write a run's synthetic set, with a manifest.")
@click.argument("run", type=click.Path(path_type=Path))
@click.option(
    "--format",
    type=click.Choice(["npz", "pt", "safetensors", "png"], case_sensitive=False),
    help="png writes class folders.  [default: the suffix of --out, else npz]",
)
@click.option("--out", type=click.Path(path_type=Path), help="Where to write.  [default: RUN/export.FORMAT]")
@round_option
@client_option
@click.option("--normalised", "--normalized", is_flag=True, help="Values as networks see them, not 0 to 1.")
@click.option("--latents", is_flag=True, help="Also write the latents, and the generator that renders them.")
def export(run: Path, **flags: Any) -> None:
    """Write a run's synthetic set, with a JSON manifest that describes it."""
    with Console() as console:
        written = fedglad.export(run, listener=console, **flags)
    for path in written:
        click.echo(f"Wrote {path}")
