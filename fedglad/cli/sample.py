"""`fedglad sample`."""

from pathlib import Path

import click

from fedglad.cli.console import Console
from fedglad.cli.options import GroupedCommand, settings_options
from fedglad.config.ddpm import SampleSettings


@click.command(cls=GroupedCommand)
@click.argument("run", type=click.Path(path_type=Path))
@settings_options(SampleSettings)
def sample(settings: SampleSettings, run: Path) -> None:
    """Draw images from a diffusion model.

    RUN is the folder that `fedglad train --task ddpm` wrote, or the ddpm.safetensors in it.
    """
    from fedglad.commands.sample import write_samples
    from fedglad.runs.hardware import explaining_memory

    with Console() as console, explaining_memory("Lower --batch-size, or --count."):
        write_samples(run, settings, console)
    click.echo(f"Wrote {settings.out}")
