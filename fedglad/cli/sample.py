"""`fedglad sample`."""

from pathlib import Path
from typing import Any

import click

from fedglad.cli.console import Console
from fedglad.cli.options import GroupedCommand, command_flags
from fedglad.config.ddpm import SampleSettings


@click.command(cls=GroupedCommand)
@click.argument("run", type=click.Path(path_type=Path))
@command_flags(SampleSettings)
def sample(run: Path, config: Path | None, **flags: Any) -> None:
    """Draw images from a diffusion model.

    RUN is the folder that `fedglad train --task ddpm` wrote, or the ddpm.safetensors in it.
    """
    from fedglad.commands.sample import write_samples
    from fedglad.runs.hardware import explaining_memory

    settings = SampleSettings.load(flags, config=config)
    with Console() as console, explaining_memory("Lower --batch-size, or --count."):
        write_samples(run, settings, console)
    click.echo(f"Wrote {settings.out}")
