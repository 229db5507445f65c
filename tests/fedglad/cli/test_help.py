from collections import Counter

import click
import pytest

from fedglad.cli.options import GroupedCommand
from tests.stored.interface import commands

MOST_UNDER_ONE_HEADING = 30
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
