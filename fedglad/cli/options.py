"""Flags made from a settings class."""

import functools
import inspect
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from pydantic.fields import FieldInfo

from fedglad.config.base import NAMING_CODE, Flag, Settings, flag_name, leaf_types, named_code
from fedglad.config.files import Presets, read_config, stored_layers


class SettingOption(click.Option):
    """A flag that passes its text on unparsed, or None if absent: the settings class does the checking."""

    def __init__(self, declarations: list[str], *, group: str, **attributes: Any) -> None:
        super().__init__(declarations, **attributes)
        self.group = group


class GroupedCommand(click.Command):
    """A command whose --help sorts its options under headings, and whose list flags take several words."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Read `--client-dirs A B` as `--client-dirs A --client-dirs B`, the only form that click knows."""
        lists = {
            name.replace("_", "-")
            for option in self.params
            if isinstance(option, click.Option) and option.multiple and option.nargs == 1
            for name in option.opts
            if not option.is_flag and option.name != "plugins"  # which may stand before a run's folder
        }
        words: list[str] = []
        flag = None
        for word in args:
            if re.match(r"-[^\d.]", word):  # a negative number is a value
                name = word.partition("=")[0].replace("_", "-")
                flag = name if name in lists else None
            elif flag and words[-1].replace("_", "-") != flag:
                words.append(flag)
            words.append(word)
        return super().parse_args(ctx, words)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        groups = defaultdict(list)
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx)):
                groups[getattr(parameter, "group", "Options")].append(record)
        for heading in sorted(groups, key=lambda heading: heading != "Options"):
            with formatter.section(heading):
                formatter.write_dl(groups[heading])


config_option = click.option(
    "--config",
    type=click.Path(path_type=Path),
    metavar="FILE.toml",
    help="Settings from a file, such as a run's config.toml. Flags override it.",
)
plugin_option = click.option(
    "--plugin",
    "plugins",
    cls=SettingOption,
    group="Plug-ins",
    multiple=True,
    metavar="MODULE:NAME",
    help="Allow a plug-in that a stored run or file names. Its code will run.",
)


def settings_options(
    settings_class: type[Settings], presets: Presets | None = None
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command a flag for each setting, and --config; it receives them resolved, as `settings`.

    With `presets`, which looks up a preset's values, the command's own --preset flag is applied as well.
    A command with a parameter `plugins` receives the plug-ins that the command line names or allows.
    """

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        wants_plugins = "plugins" in inspect.signature(command).parameters

        @functools.wraps(command)
        def with_settings(
            config: Path | None, preset: str | None = None, plugins: tuple[str, ...] = (), **arguments: Any
        ) -> None:
            flags = {name: arguments.pop(name) for name in settings_class.fields()}
            plugins += tuple(named_code(flags))
            settings = settings_class.resolve(
                *stored_layers(
                    settings_class.migrated(read_config(config)) if config else {}, preset, presets
                ),
                {name: None if value == () else value for name, value in flags.items()},
                plugins=plugins,
            )
            command(settings=settings, **arguments, **({"plugins": plugins} if wants_plugins else {}))

        if wants_plugins or not settings_class.fields().keys().isdisjoint(NAMING_CODE):
            plugin_option(with_settings)
        for name, field in reversed(settings_class.fields().items()):
            setting_flag(name, field)(with_settings)
        return config_option(with_settings)

    return decorate


def setting_flag(name: str, field: FieldInfo, *, repeats: bool = False) -> Callable[[Any], Any]:
    """The flag of one setting. One that `repeats` gives a tuple of the values that it was given."""
    flag, leaves = Flag.of(field), leaf_types(field.annotation)
    spellings = [flag_name(name), *(f"--{alias}" for alias in flag.aliases)]
    attributes: dict[str, Any] = {"cls": SettingOption, "group": flag.group, "help": _help(field)}
    attributes["multiple"] = repeats or Ellipsis in leaves or field.default == {}
    if bool in leaves:
        spellings[0] += "/" + flag_name(f"no_{name}")
        return click.option(name, *spellings, default=() if repeats else None, **attributes)
    if len(values := [leaf for leaf in leaves if leaf is not type(None)]) == 2 and values[0] is values[1]:
        attributes["nargs"] = 2
    metavar = flag.metavar or _metavar(leaves) + "..." * (Ellipsis in leaves)
    return click.option(name, *spellings, metavar=metavar, **attributes)


def _help(field: FieldInfo) -> str:
    default = field.default
    if default is None or default is False or default in ((), {}):
        return str(field.description)
    return f"{field.description}  [default: {'on' if default is True else default}]"


def _metavar(leaves: list[Any]) -> str:
    names = {int: "N", float: "X", str: "NAME", Path: "PATH"}
    return "|".join(
        dict.fromkeys(names.get(leaf, leaf) for leaf in leaves if leaf in names or type(leaf) is str)
    )
