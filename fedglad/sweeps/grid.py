"""From settings with several values to the cells of a grid. Nothing here imports torch."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args, get_origin

from fedglad.config.base import flag_name, leaf_types, named_code, plain_key
from fedglad.config.distill import DistillSettings
from fedglad.config.files import PRESET, pop_preset
from fedglad.config.plugins import Option, declared_options, parse_options
from fedglad.config.resolution import GIVEN
from fedglad.core import trust
from fedglad.core.errors import InputError

MAX_CELLS = 10_000
FIELDS = {name: field for name, field in DistillSettings.fields().items() if not field.exclude}
"""The settings that a sweep takes."""

_COMMAND_LINE_ONLY = {"out", "parallel", "columns", "plugin", "dry_run"}
_TABLES = DistillSettings.option_tables()
_HOLDING_COMMAS = ("eval_mode", "generator", "best_by")

Choices = dict[str, list[Any]]
"""The values of each setting. A plug-in's option is a setting too, named like `objective_options.weight`."""


@dataclass(frozen=True)
class Point:
    """One value of each setting that was given."""

    values: dict[str, Any]
    plugins: tuple[str, ...]

    def settings(self, **further: Any) -> DistillSettings:
        values = dict(self.values)
        preset = DistillSettings.preset_values(str(values.pop(PRESET))) if PRESET in values else {}
        return DistillSettings.resolve(preset, _nested(values), further, plugins=self.plugins)


def file_choices(content: Mapping[str, Any]) -> Choices:
    """In a file, a list holds alternatives. For a setting that is a list itself, a list of lists does."""
    settings = dict(content)
    choices = {} if (presets := pop_preset(settings)) is None else {PRESET: _listed(presets)}
    for name in _COMMAND_LINE_ONLY.intersection(map(plain_key, settings)):
        raise InputError(f"A sweep's file cannot set {name}. Remove it, and give {flag_name(name)} instead.")
    for name, value in DistillSettings.respell(settings).items():
        if name not in FIELDS:
            raise InputError(f"A sweep sets {name} for each run itself. Remove it from the file.")
        if name in _TABLES:
            options = parse_options(value, flag_name(name))
            choices |= {f"{name}.{option}": _listed(values) or [[]] for option, values in options.items()}
        elif _is_tuple(name) and not (isinstance(value, list) and value and isinstance(value[0], list)):
            choices[name] = [value]
        else:
            choices[name] = _listed(value)
    for name, values in choices.items():
        if not values:
            raise InputError(f"The list of {name} is empty. Give it a value, or remove the line.")
    return choices


def flag_choices(flags: Mapping[str, Sequence[Any]]) -> Choices:
    """On the command line, spaces or commas stand between alternatives, or the flag is repeated."""
    choices: Choices = {}
    for name, words in flags.items():
        leaves = leaf_types(FIELDS[name].annotation) if name in FIELDS else []
        if not words:
            continue
        if name in _TABLES:
            for word in words:
                [(option, value)] = parse_options(word, flag_name(name)).items()
                choices.setdefault(f"{name}.{option}", []).extend(_split([value]))
        elif Ellipsis in leaves:
            choices[name] = [list(words)]
        else:
            choices[name] = list(words) if Path in leaves or name in _HOLDING_COMMAS else _split(words)
    return choices


def override(earlier: Choices, later: Choices) -> Choices:
    """A later setting replaces the earlier one and its rivals, whole."""
    displaced = {name for names in DistillSettings.rivals if later.keys() & set(names) for name in names}
    for table, registry in _TABLES.items():
        before, after = earlier.get(registry.kind), later.get(registry.kind)
        if before and after and not any(choice in before for choice in after):
            displaced |= {name for name in earlier if name.startswith(f"{table}.")}
    return {name: values for name, values in earlier.items() if name not in displaced} | later


def file_content(choices: Choices) -> dict[str, Any]:
    """The inverse of `file_choices`."""
    alone = {
        name for name, (first, *rest) in choices.items() if not (rest or isinstance(first, list | tuple))
    }
    return _nested({name: values[0] if name in alone else values for name, values in choices.items()})


def _nested(values: Mapping[str, Any]) -> dict[str, Any]:
    """With plug-ins' options back in their tables."""
    settings = {name: value for name, value in values.items() if "." not in name}
    for name in [name for name in values if "." in name]:
        table, _, option = name.partition(".")
        settings.setdefault(table, {})[option] = values[name]
    return settings


def points(choices: Choices, plugins: Iterable[str]) -> list[Point]:
    """Every combination, a seed at a time, so that an unfinished table has every row.

    Settings that exclude each other, such as --beta and --bias, share one axis.
    """
    allowed = tuple(plugins)
    trust.admit(named_code(choices), allowed)
    owners = {name: _owners(name, choices) for name in choices if "." in name}
    axes: dict[tuple[str, ...], list[dict[str, Any]]] = {}
    for name in sorted(choices, key=lambda name: name != "seed"):
        rivals = next((names for names in DistillSettings.rivals if name in names), (name,))
        values = _alternatives(choices[name], owners.get(name, {}).values())
        axes.setdefault(rivals, []).extend({name: value} for value in values)
    if (count := math.prod(map(len, axes.values()))) > MAX_CELLS:
        raise InputError(f"This grid has {count:,} cells, and the limit is {MAX_CELLS:,}. Give fewer values.")
    grid = []
    for parts in itertools.product(*axes.values()):
        point = {name: value for part in parts for name, value in part.items()}
        # An option that no plug-in declares stays, to be refused with the cell.
        foreign = {name for name in owners if owners[name] and str(point[_kind(name)]) not in owners[name]}
        grid.append(Point({name: point[name] for name in point if name not in foreign}, allowed))
    return grid


def check_used(grid: Sequence[Point], names: Iterable[str]) -> None:
    """Refuse a flag that no cell uses. One that only some methods use is shared."""
    unused = dict.fromkeys(names, "")
    for point in grid:
        with suppress(InputError):  # reported with its cell
            reasons = point.settings().unused(GIVEN)
            if not (unused := {name: reasons[name] for name in unused if name in reasons}):
                return
    for name, reason in unused.items():
        if reason:
            raise InputError(f"{flag_name(name)} would have no effect in any cell: {reason}. Leave it out.")


def _kind(option: str) -> str:
    return _TABLES[option.partition(".")[0]].kind


def _owners(name: str, choices: Choices) -> dict[str, Option]:
    """The plug-ins in the grid that declare an option."""
    table, _, key = name.partition(".")
    plugins = map(str, choices.get(_kind(name), []))
    declared = {plugin: declared_options(_TABLES[table], plugin) for plugin in plugins}
    return {plugin: options[key] for plugin, options in declared.items() if key in options}


def _alternatives(values: list[Any], options: Iterable[Option]) -> list[Any]:
    """For an option that is a list itself, a flat list is one value."""
    whole = any(option.takes(values) and not any(map(option.takes, values)) for option in options)
    return [values] if whole else values


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _split(words: Iterable[Any]) -> list[Any]:
    def parts(word: Any) -> list[Any]:
        return [part.strip() for part in word.split(",") if part.strip()] if isinstance(word, str) else []

    return [part for word in words for part in parts(word) or [word]]


def _is_tuple(name: str) -> bool:
    annotation = FIELDS[name].annotation
    return any(get_origin(part) is tuple for part in (annotation, *get_args(annotation)))
