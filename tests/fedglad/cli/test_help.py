from collections import Counter

import click
import pytest

from fedglad.cli.main import main
from fedglad.cli.options import GroupedCommand
from fedglad.cli.train import task_command
from fedglad.config.train import TASKS

MOST_UNDER_ONE_HEADING = 30


def commands(command=main, name="fedglad"):
    """Every command and group, by the words that call it."""
    yield name, command
    if name == "fedglad train":
        yield from ((f"{name} --task {task}", task_command(task)) for task in TASKS.entries)
    if isinstance(command, click.Group):
        context = click.Context(command)
        for word in command.list_commands(context):
            yield from commands(command.get_command(context, word), f"{name} {word}")


COMMANDS = dict(commands())


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_options_are_explained_and_grouped_and_show_their_defaults(command):
    context = click.Context(command)
    options = [option for option in command.params if isinstance(option, click.Option) and not option.hidden]
    for option in options:
        assert option.help, option.name
        if isinstance(option.default, str | int | float) and option.default is not False:
            assert "default" in option.get_help_record(context)[1], option.name
    if len(options) > 12:
        assert isinstance(command, GroupedCommand)
        assert (
            max(Counter(getattr(option, "group", "") for option in options).values())
            <= MOST_UNDER_ONE_HEADING
        )
