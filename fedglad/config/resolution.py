"""The one way from what was given to a command's settings: defaults < preset < file < flags."""

import os
from collections import ChainMap
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from types import NoneType
from typing import Any, ClassVar, Self

import tomli_w
from pydantic import PrivateAttr, ValidationError

from fedglad.config.base import (
    Condition,
    Flag,
    Section,
    Values,
    flag_name,
    is_on,
    leaf_types,
    named_code,
    plain_key,
)
from fedglad.config.defaults import Defaults, SameAs
from fedglad.config.files import pop_preset, read_config, was_stored
from fedglad.config.plugins import parse_options
from fedglad.core import trust
from fedglad.core.errors import InputError, suggestion
from fedglad.core.files import PathLike, as_path

GIVEN, DEFAULT, AUTOMATIC = "given", "default", "chosen for this data and machine"


class Layer(dict[str, Any]):
    """Values, and where they come from. Any other mapping counts as given by the user."""

    def __init__(self, origin: str, values: Values) -> None:
        super().__init__(values)
        self.origin = origin


@dataclass(frozen=True)
class _Origins:
    of: dict[str, str] = field(default_factory=dict, compare=False)  # equal values are equal settings


class Settings(Section):
    """All the settings of a command."""

    presets: ClassVar[dict[str, dict[str, Any]]] = {}
    conditional_defaults: ClassVar[Sequence[Defaults]] = ()

    _origins: _Origins = PrivateAttr(_Origins())

    @classmethod
    def load(
        cls,
        given: Values,
        preset: str | None = None,
        config: PathLike | None = None,
        plugins: Iterable[str] = (),
        without: Collection[str] = (),
    ) -> Self:
        """The settings that a user asks for, by flags or keywords, over a file and a preset.

        What they wrote must apply. A preset, or a file that fedglad stored, may hold more than this run uses.
        Settings `without` are taken from neither.
        """
        given = {
            name: os.fspath(value) if isinstance(value, os.PathLike) else value
            for name, value in given.items()
            if not (value is None or value == ())
        }
        plugins = [*plugins, *named_code(given)]
        in_file = cls.read(config)
        named = pop_preset(in_file)
        preset = preset or named
        below = [
            Layer(origin, {name: value for name, value in values.items() if name not in without})
            for origin, values in (
                (f"--preset {preset}", cls.preset_values(str(preset)) if preset else {}),
                (str(config), in_file),
            )
        ]
        settings = cls.resolve(*below, given, plugins=plugins)
        if (meant := settings.as_meant(given)) != given:
            settings = cls.resolve(*below, meant, plugins=plugins)
        if preset:
            settings.check_preset(str(preset))
        unused = settings.unused(GIVEN)
        if config and not was_stored(as_path(config)) and (idle := settings.unused(str(config))):
            with suppress(InputError):  # a file may serve several methods, among which the flags choose
                unused |= {n: idle[n] for n in cls.resolve(*below, plugins=plugins).unused() if n in idle}
        for name, reason in unused.items():
            raise InputError(f"{flag_name(name)} would have no effect: {reason}. Leave it out.")
        return settings

    @classmethod
    def resolve(cls, *layers: Values, plugins: Iterable[str] = ()) -> Self:
        """Settings from layers of values, each overriding those before it. None means "not given".

        A run that is resumed is the first layer. One that names code is refused unless `plugins`, which must
        come from the user, holds that name.
        """
        values = cls.merge(*layers)
        stored = as_path(str(values.get("out"))) / "config.toml"
        if values.get("resume") is True and stored.is_file():
            layers = (Layer(str(stored), cls.read(stored)), *layers)
            values = cls.merge(*layers)
        trust.admit(named_code(values), plugins)
        origins = {name: getattr(layer, "origin", GIVEN) for layer in layers for name in cls.respell(layer)}
        values = {name: cls._spelt(name, value) for name, value in values.items()}
        values = {name: value for name, value in values.items() if value is not None}
        origins = {name: origins[name] for name in values}

        usual = {name: field.default for name, field in cls.fields().items()}
        for defaults in cls.conditional_defaults:
            if defaults.when.holds(ChainMap(values, usual)):
                fresh = {name: value for name, value in defaults.values.items() if cls._is_open(name, values)}
                values |= fresh
                origins |= dict.fromkeys(fresh, f"{DEFAULT} with {defaults.when.text}")
        values |= {name: (usual | values)[to.name] for name, to in values.items() if isinstance(to, SameAs)}
        try:
            settings = cls(**values)
        except ValidationError as error:
            raise InputError(_explain(error, cls.fields())) from None
        settings._origins = _Origins(origins)
        return settings

    @classmethod
    def read(cls, config: PathLike | None) -> dict[str, Any]:
        return cls.migrated(read_config(as_path(config))) if config else {}

    @classmethod
    def merge(cls, *layers: Values) -> dict[str, Any]:
        """The layers as one, unchecked. A plug-in's options merge one by one, and go when it is replaced."""
        merged: dict[str, Any] = {}
        for layer in layers:
            given = cls.respell(layer)
            for group in cls.rivals:
                if any(is_on(given.get(name)) and not cls._unsets(name, given[name]) for name in group):
                    merged = {name: value for name, value in merged.items() if name not in group}
            for name, registry in cls.option_tables().items():
                kind = registry.kind
                if kind in given and merged.get(kind, given[kind]) != given[kind]:
                    merged.pop(name, None)
                if name in given:
                    given[name] = merged.get(name, {}) | parse_options(given[name], flag_name(name))
            merged |= given
        return merged

    @classmethod
    def spellings(cls) -> dict[str, str]:
        """From each name and alias, in lower case, to its setting."""
        return {
            spelling.lower(): name
            for name, field in cls.fields().items()
            for spelling in (name, *Flag.of(field).aliases)
        }

    @classmethod
    def respell(cls, layer: Values) -> dict[str, Any]:
        """The values that are given, under their settings' own names."""
        names = cls.spellings()
        given: dict[str, Any] = {}
        for key, value in layer.items():
            name = names.get(plain_key(key))
            if name is None:
                cls.refuse_absent(key)
                raise InputError(f"There is no setting called {key!r}.{suggestion(key, names)} See --help.")
            if name in given:
                raise InputError(f"{flag_name(name)} is given twice, once as {key!r}. Keep one.")
            if value is not None:
                given[name] = value
        return given

    @classmethod
    def preset_values(cls, name: str) -> dict[str, Any]:
        if (values := cls.presets.get(name.strip().lower().replace("_", "-"))) is None:
            choices = f"Choose from: {', '.join(cls.presets)}." if cls.presets else "This command has none."
            raise InputError(f"There is no preset called {name!r}.{suggestion(name, cls.presets)} {choices}")
        return values

    def origin(self, name: str) -> str:
        return self._origins.of.get(name, DEFAULT)

    def unused(self, origin: str | None = None) -> dict[str, str]:
        """The settings that have no effect, each with the reason. Or only those that `origin` turns on."""
        values, found = self.flat(), {}
        for name, value in values.items():
            asked = origin is None or (self.origin(name) == origin and _asks(value))
            if asked and (lacking := [need.text for need in self.needs(name) if not need.holds(values)]):
                found[name] = f"it needs {lacking[0]}"
        return found

    def explained(self) -> str:
        """The settings that apply, as a settings file whose comments say where each value came from."""
        unused, lines = self.unused(), []
        for name, value in self.flat(exclude_none=True).items():
            if name not in unused and value not in ([], {}):
                lines.append(f"{f'{name} = {_toml(value)}':<40} # {self.origin(name)}")
        return "\n".join(lines)

    def but(self, **changes: Any) -> Self:
        copy = super().but(**changes)
        changed = [name for name, value in changes.items() if value != getattr(self, name)]
        copy._origins = _Origins(self._origins.of | dict.fromkeys(changed, AUTOMATIC))
        return copy

    # What a command may add to the steps above.

    @classmethod
    def migrated(cls, values: dict[str, Any]) -> dict[str, Any]:
        """A file's values in today's terms, whichever release wrote it."""
        return values

    @classmethod
    def refuse_absent(cls, key: str) -> None:
        """Raise InputError if there is more to say of this name than that it is no setting."""

    def as_meant(self, given: Values) -> Values:
        """The flags again, if the meaning of one depends on these settings."""
        return given

    def needs(self, name: str) -> Sequence[Condition]:
        return Flag.of(self.fields()[name]).needs

    def check_preset(self, preset: str) -> None:
        """Raise InputError if the preset does not suit what was laid over it."""

    @classmethod
    def _is_open(cls, name: str, values: Values) -> bool:
        rivals = [rival for group in cls.rivals if name in group for rival in group]
        return name not in values and not any(is_on(values.get(rival)) for rival in rivals)

    @classmethod
    def _unsets(cls, name: str, value: Any) -> bool:
        """`--epsilon none` undoes an earlier layer, as neither a flag nor TOML can otherwise."""
        leaves = leaf_types(cls.fields()[name].annotation)
        return str(value).strip().lower() == "none" and NoneType in leaves and not {str, "none"} & set(leaves)

    @classmethod
    def _spelt(cls, name: str, value: Any) -> Any:
        """As conditions expect it: a name as it is registered, and None if it is unset."""
        if (registry := Flag.of(cls.fields()[name]).names) and type(value) in (str, int, float):
            return registry.canonical(str(value))
        return None if cls._unsets(name, value) else value


def _asks(value: Any) -> bool:
    """Turning off what is off anyway misleads nobody."""
    return is_on(value) and value != "none"


def _toml(value: Any) -> str:
    """On one line."""
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key} = {_toml(item)}' for key, item in value.items())}}}"
    return tomli_w.dumps({"x": value}).removeprefix("x = ").strip()


def _explain(error: ValidationError, names: Collection[str]) -> str:
    """One sentence about the first setting that is wrong."""
    first = error.errors()[0]
    if first["type"] == "value_error":
        return str(first["ctx"]["error"])
    # A union fails once per member, and each failure names something that would have done.
    name = next(str(part) for part in first["loc"] if part in names)
    failures = [failure for failure in error.errors() if name in failure["loc"]]
    wanted = dict.fromkeys(failure["msg"].split(", unable")[0].removeprefix("Input ") for failure in failures)
    return f"{flag_name(name)} cannot be {first['input']!r}: it {', or it '.join(wanted)}."
