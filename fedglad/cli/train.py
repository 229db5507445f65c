"""`fedglad train`: a command for each task, made from that task's settings."""

import inspect
from typing import Any

import click

import fedglad
from fedglad.cli.console import Console
from fedglad.cli.options import GroupedCommand, command_flags, dry_run_option
from fedglad.cli.output import training_lines
from fedglad.config.train import DEFAULT_TASK, KIND, TASKS, TrainSettings, task_asked

ADVICE = "Settings resolve as defaults < --preset < --config < flags. Ctrl-C stops at a checkpoint."


class _AnyTaskCommand(GroupedCommand):
    """The default task's command, which hands over to that of the task that the words ask for."""

    def make_context(
        self, info_name: str | None, args: list[str], parent: click.Context | None = None, **extra: Any
    ) -> click.Context:
        return task_command(_task_asked(args)).make_context(info_name, args, parent, **extra)


def task_command(task: str, words: str = KIND, cls: type[GroupedCommand] = GroupedCommand) -> GroupedCommand:
    """The command that trains one task. `words` are what the user types to reach it."""
    settings_class: type[TrainSettings] = TASKS.load(task)

    @dry_run_option
    @command_flags(settings_class)
    def train(dry_run: bool, **flags: Any) -> None:
        flags["task"] = flags["task"] or task
        with Console() as console:
            result = fedglad.train(dry_run=dry_run, listener=console, **flags)
        click.echo(result.summary["config"] if dry_run else "\n".join(training_lines(result.folder)))

    advice = ADVICE if settings_class.presets else ADVICE.replace(" < --preset", "")
    command = click.command(cls=cls, help=f"{inspect.getdoc(settings_class)}\n\n{advice}")(train)
    command.settings_class = settings_class
    for parameter in command.params:
        if isinstance(parameter, click.Option) and parameter.name == "task":
            parameter.hidden = words != KIND
    return command


train = task_command(DEFAULT_TASK, cls=_AnyTaskCommand)
train.short_help = "Train a classifier, a GAN or a diffusion model on one dataset."


def _task_asked(args: list[str]) -> str:
    options: list[click.Parameter] = [click.Option([name]) for name in ("--task", "--config", "--out")]
    reader = click.Command(None, params=[*options, click.Option(["--resume"], is_flag=True)])
    given = reader.make_context(None, [*args], resilient_parsing=True, ignore_unknown_options=True).params
    task, config, out = (x if isinstance(x := given[key], str) else None for key in ("task", "config", "out"))
    return task_asked(task, config, out, given["resume"])
