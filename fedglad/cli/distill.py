"""`fedglad distill`."""

from contextlib import suppress

import click

from fedglad.cli import output
from fedglad.cli.console import Console, stopping_gently
from fedglad.cli.options import DistillCommand, settings_options
from fedglad.config.distill import DistillSettings
from fedglad.core.errors import InputError
from fedglad.events import Notice


@click.command(cls=DistillCommand)
@click.option(
    "--dry-run", is_flag=True, help="Show each setting, where it came from, and the cost. Run nothing."
)
@settings_options(DistillSettings)
def distill(settings: DistillSettings, dry_run: bool) -> None:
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
    from fedglad.runs.distill.announcement import introduction
    from fedglad.runs.distill.estimate import estimate
    from fedglad.runs.distill.launch import RankZeroFailed, is_worker, launch
    from fedglad.runs.distill.plan import make_plan
    from fedglad.runs.hardware import explaining_memory

    with Console() as console, explaining_memory(), stopping_gently():
        if dry_run and settings.transport.engine == "flower":
            raise InputError("--dry-run times steps on training data, and silos keep theirs. Leave one out.")
        if is_worker(settings):
            with suppress(
                RankZeroFailed
            ):  # were this rank to fail first, torchrun would cut that message off
                if not dry_run:
                    launch(settings, console)
        elif dry_run:
            console(Notice(introduction(plan := make_plan(settings, console))))
            click.echo(plan.settings.explained())
            console(Notice(str(estimate(plan, dry_run=True))))
        else:
            click.echo("\n".join(["", *output.distillation_lines(launch(settings, console).folder)]))
