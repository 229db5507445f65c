"""Flags made from a settings class."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import click
from pydantic.fields import FieldInfo

from fedglad.config.base import Flag, Settings, flag_name, leaf_types
from fedglad.config.files import read_config


class SettingOption(click.Option):
    """A flag that passes its text on unparsed, or None if absent: the settings class does the checking."""

    def __init__(self, declarations: list[str], *, group: str, **attributes: Any) -> None:
        super().__init__(declarations, **attributes)
        self.group = group


class GroupedCommand(click.Command):
    """A command whose --help sorts its options under headings, and whose list flags take several words."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Read `--client-dirs A B` as `--client-dirs A --client-dirs B`, the only form that click knows."""
        lists = {name for parameter in self.params if parameter.multiple for name in parameter.opts}
        words: list[str] = []
        flag = None
        for word in args:
            if word.startswith("-"):
                name = word.partition("=")[0].replace("_", "-")
                flag = name if name in lists else None
            elif flag and words[-1].replace("_", "-") != flag:
                words.append(flag)
            words.append(word)
        return super().parse_args(ctx, words)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        groups = defaultdict(list)
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                groups[getattr(parameter, "group", "Options")].append(record)
        for heading in sorted(groups, key=lambda heading: heading != "Options"):
            with formatter.section(heading):
                formatter.write_dl(groups[heading])


def settings_options(
    settings_class: type[Settings], presets: Callable[[str], Mapping[str, Any]] | None = None
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command a flag for each setting, and --config; it receives them resolved, as `settings`.

    With `presets`, which looks up a preset's values, the command's own --preset flag is applied as well.
    """

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def with_settings(config: Path | None, preset: str | None = None, **arguments: Any) -> None:
            flags = {name: arguments.pop(name) for name in settings_class.model_fields}
            settings = settings_class.resolve(
                presets(preset) if presets and preset else {},
                read_config(config) if config else {},
                {name: None if value == () else value for name, value in flags.items()},
            )
            command(settings=settings, **arguments)

        for name, field in reversed(settings_class.model_fields.items()):
            _flag(name, field)(with_settings)
        return click.option(
            "--config",
            type=click.Path(path_type=Path),
            metavar="FILE.toml",
            help="Settings from a file, such as a run's config.toml. Flags override it.",
        )(with_settings)

    return decorate


def _flag(name: str, field: FieldInfo) -> Callable[[Any], Any]:
    flag, leaves = Flag.of(field), leaf_types(field.annotation)
    spellings = [flag_name(name), *(f"--{alias}" for alias in flag.aliases)]
    attributes: dict[str, Any] = {"cls": SettingOption, "group": flag.group, "help": _help(field)}
    if bool in leaves:
        spellings[0] += "/" + flag_name(f"no_{name}")
        return click.option(name, *spellings, default=None, **attributes)
    if Ellipsis in leaves:
        attributes["multiple"] = True
    elif len(values := [leaf for leaf in leaves if leaf is not type(None)]) == 2 and values[0] is values[1]:
        attributes["nargs"] = 2
    return click.option(name, *spellings, metavar=flag.metavar or _metavar(leaves), **attributes)


def _help(field: FieldInfo) -> str:
    default = field.default
    if default is None or default is False or default == ():
        return str(field.description)
    return f"{field.description}  [default: {'on' if default is True else default}]"


def _metavar(leaves: list[Any]) -> str:
    names = {int: "N", float: "X", str: "NAME", Path: "PATH"}
    return "|".join(
        dict.fromkeys(names.get(leaf, leaf) for leaf in leaves if leaf in names or type(leaf) is str)
    )
