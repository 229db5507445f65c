"""`fedglad distill`."""

from contextlib import suppress
from dataclasses import replace

import click
import tomli_w

from fedglad.cli import output
from fedglad.cli.console import Console, stopping_gently
from fedglad.cli.options import GroupedCommand, settings_options
from fedglad.config.distill import DistillSettings
from fedglad.config.presets import PRESETS, preset_values
from fedglad.core.errors import InputError
from fedglad.events import Event, Measurement, Notice


@click.command(cls=GroupedCommand)
@click.option("--preset", metavar="NAME", help=f"Start from one of: {', '.join(PRESETS)}.")
@click.option("--dry-run", is_flag=True, help="Print the settings and what they would cost, and stop.")
@settings_options(DistillSettings, preset_values)
def distill(settings: DistillSettings, dry_run: bool) -> None:
    """Distil data that is split across clients, and judge the result.

    Settings resolve as defaults < --preset < --config < flags. Every flag also takes underscores.
    """
    from fedglad.runs.distill.estimate import estimate
    from fedglad.runs.distill.launch import RankZeroFailed, is_worker, launch
    from fedglad.runs.distill.plan import Plan, make_plan
    from fedglad.runs.folder import RunFolder
    from fedglad.runs.hardware import explaining_memory

    def listener(event: Event) -> None:
        if isinstance(event, Measurement) and event.name == "round":
            event = Notice(output.round_line(event.values))
        console(event)

    def announce(plan: Plan) -> None:
        click.echo(output.introduction(plan))
        if plan.stand_in and plan.clients and plan.context.compute.device.type == "cpu":
            click.echo(output.slow_start(estimate(plan)))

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
            click.echo(output.introduction(plan := make_plan(settings, console)))
            click.echo("\n" + tomli_w.dumps(plan.settings.flat(exclude_none=True)))
            click.echo(output.costs(estimate(plan)))
        else:
            result = launch(settings, listener, announce=announce)
            full = RunFolder(result.folder).read_full_summary()
            click.echo("\n" + output.results(replace(result, summary=full)))
