from collections import Counter

import click
import pytest

from fedglad.cli.main import main
from fedglad.cli.options import GroupedCommand

MOST_UNDER_ONE_HEADING = 30


def commands(command, words=()):
    if not isinstance(command, click.Group):
        yield pytest.param(command, id=" ".join(words))
        return
    context = click.Context(command)
    for name in command.list_commands(context):
        yield from commands(command.get_command(context, name), (*words, name))


@pytest.mark.parametrize("command", list(commands(main)))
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
