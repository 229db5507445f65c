"""Flags made from a settings class."""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import click
from pydantic.fields import FieldInfo

from fedglad.config.base import NAMING_CODE, Flag, flag_name, is_on, leaf_types
from fedglad.config.defaults import Defaults
from fedglad.config.distill import ITERATION, DistillSettings
from fedglad.config.resolution import Settings

Decorator = Callable[[Callable[..., None]], Callable[..., None]]

ESSENTIALS = {
    "data_path": "Your images: class folders, an archive or arrays.",
    "dataset": "Or a dataset by name, such as CIFAR10.",
    "client_dirs": "Or data that is divided: a folder for each client.",
    "contributions": "Or each site's file from `fedglad contribute`.",
    "nworkers": "Otherwise, the number of clients to simulate.",
    "beta": "How evenly they share classes, from 0.1 to 100.",
    "ipc": "Synthetic images for each class.",
    "method": "The federated method, such as fedglad or fedavg.",
    "rounds": "Rounds of communication.",
    "model": "The architecture, such as ConvNet or ResNet18.",
    "backbone": "Or a pretrained network, by its Hugging Face id.",
    "epsilon": "Differential privacy, with this budget.",
    "device": "cpu, cuda or mps. By default, the best there is.",
    "out": "The folder for the results.",
    "resume": "Continue the run in --out.",
    "preset": "Named settings, such as tiny or cpu-cifar10.",
}
"""The settings in the short help, each in one line."""


class SettingOption(click.Option):
    """A flag that passes its text on unparsed, or None if absent: the settings class does the checking."""

    def __init__(self, declarations: list[str], *, heading: str, **attributes: Any) -> None:
        super().__init__(declarations, **attributes)
        self.heading = heading


class GroupedCommand(click.Command):
    """A command whose --help sorts its options under headings, and whose list flags take several words."""

    settings_class: type[Settings] = Settings
    """It may have more to say of a flag than that there is none."""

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
        try:
            return super().parse_args(ctx, words)
        except click.NoSuchOption as error:
            self.settings_class.refuse_absent(error.option_name)
            raise

    def headed_options(self, ctx: click.Context) -> dict[str, list[tuple[str, str]]]:
        """Each option's flags and help, under its heading."""
        found: dict[str, list[tuple[str, str]]] = {"Options": []}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx)):
                found.setdefault(getattr(parameter, "heading", "Options"), []).append(record)
        return found

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for heading, records in self.headed_options(ctx).items():
            with formatter.section(heading):
                formatter.write_dl(records)


class DistillCommand(GroupedCommand):
    """A command with the flags of `distill`: --help has the essentials, and --help-all has the rest."""

    settings_class = DistillSettings

    def __init__(self, *arguments: Any, **attributes: Any) -> None:
        super().__init__(*arguments, **attributes)
        click.help_option("--help-all", callback=_print_all, help="Show every flag.")(self)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        rest = super().parse_args(ctx, args)
        # What FedDG's spelling means depends on the method, so it must reach the settings.
        spelt = any(word.partition("=")[0] == f"--{ITERATION}" for word in args)
        if spelt and isinstance(ctx.params.get("iterations"), str):
            ctx.params[ITERATION] = ctx.params.pop("iterations")
        return rest

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        if ctx.meta.get("help_all"):
            super().format_options(ctx, formatter)
            return
        options = {str(x.name): x for x in self.params if isinstance(x, click.Option)}
        own = {name: str(x.help) for name, x in options.items() if not isinstance(x, SettingOption)}
        texts = ESSENTIALS | own | ESSENTIALS  # these first, and in their short form
        rows = [(f"{flag_name(x)} {options[x].metavar or ''}", texts[x]) for x in texts if x in options]
        with formatter.section("Options"):
            formatter.write_dl(rows)


def _print_all(ctx: click.Context, _: click.Parameter, asked: bool) -> None:
    if asked:
        ctx.meta["help_all"] = True
        click.echo(ctx.get_help())
        ctx.exit()


dry_run_option = click.option(
    "--dry-run", is_flag=True, help="Show each setting, where it came from, and the cost. Run nothing."
)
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
    heading="Plug-ins",
    multiple=True,
    metavar="MODULE:NAME",
    help="Allow a plug-in that a stored run or file names. Its code will run.",
)


def setting_flags(kind: type[Settings], names: Iterable[str], *, repeats: bool = False) -> Decorator:
    """The flags of these settings. One that `repeats` gives a tuple of the values that it was given."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        for name in reversed(list(names)):
            _flag(name, kind.fields()[name], kind.conditional_defaults, repeats)(command)
        return command

    return decorate


def command_flags(kind: type[Settings], *, plugins: bool = False) -> Decorator:
    """Give a command a flag for each setting, --config, and where they have a use, --preset and --plugin."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        if plugins or not kind.fields().keys().isdisjoint(NAMING_CODE):
            plugin_option(command)
        setting_flags(kind, kind.fields())(command)
        if kind.presets:
            help = f"Start from named settings: {', '.join(kind.presets)}."
            click.option("--preset", metavar="NAME", help=help)(command)
        return config_option(command)

    return decorate


def _flag(name: str, field: FieldInfo, conditional: Sequence[Defaults], repeats: bool) -> Decorator:
    flag, leaves = Flag.of(field), leaf_types(field.annotation)
    spellings = [flag_name(name), *(f"--{alias}" for alias in flag.aliases)]
    attributes: dict[str, Any] = {
        "cls": SettingOption,
        "heading": flag.heading,
        "help": _help(name, field, conditional),
    }
    attributes["multiple"] = repeats or Ellipsis in leaves or field.default == {}
    if bool in leaves:
        spellings[0] += "/" + flag_name(f"no_{name}")
        return click.option(name, *spellings, default=() if repeats else None, **attributes)
    if len(values := [leaf for leaf in leaves if leaf is not type(None)]) == 2 and values[0] is values[1]:
        attributes["nargs"] = 2
    metavar = flag.metavar or _metavar(leaves) + "..." * (Ellipsis in leaves)
    return click.option(name, *spellings, metavar=metavar, **attributes)


def _help(name: str, field: FieldInfo, conditional: Sequence[Defaults]) -> str:
    """With the usual default first, and then the others in the order in which they are tried."""
    others = [f"{_shown(x.values[name])} with {x.when.text}" for x in conditional if name in x.values]
    defaults = [_shown(field.default)] * is_on(field.default) + others
    return str(field.description) + f"  [default: {'; '.join(defaults)}]" * bool(defaults)


def _shown(value: Any) -> str:
    if isinstance(value, tuple):
        return " ".join(map(str, value))
    return "on" if value is True else str(value)


def _metavar(leaves: list[Any]) -> str:
    names = {int: "N", float: "X", str: "NAME", Path: "PATH"}
    return "|".join(
        dict.fromkeys(names.get(leaf, str(leaf)) for leaf in leaves if leaf in names or type(leaf) in names)
    )
