"""Settings declared once, and read alike from flags, files and Python."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self, get_args, get_origin

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic.fields import FieldInfo

from fedglad.config.plugins import checked_options, parse_options
from fedglad.core import trust
from fedglad.core.errors import InputError, suggestion
from fedglad.core.registry import Registry

Rivals = tuple[tuple[str, ...], ...]

NAMING_CODE = ("model", "objective", "method", "eval_mode")
"""The settings whose value can name a plug-in."""


@dataclass(frozen=True)
class Flag:
    """How a setting appears on the command line."""

    group: str
    aliases: tuple[str, ...]
    metavar: str | None

    @staticmethod
    def of(field: FieldInfo) -> "Flag":
        return next(item for item in field.metadata if isinstance(item, Flag))


@dataclass(frozen=True)
class OptionsOf:
    """Marks the setting that holds a plug-in's options."""

    registry: Registry


def option(
    default: Any,
    help: str,
    *,
    group: str,
    aliases: tuple[str, ...] = (),
    metavar: str | None = None,
    **bounds: Any,
) -> Any:
    """Declare a setting. `group` heads it in --help; `bounds` are pydantic's (`ge`, `gt`, `le`)."""
    field: FieldInfo = Field(default, description=help, **bounds)
    field.metadata.append(Flag(group, aliases, metavar))
    return field


def plugin_options(registry: Registry, *, group: str) -> Any:
    """Declare the setting `KIND_options`, which holds the options of the plug-in that `KIND` names."""
    help = f"Options of a --{registry.kind} that is a plug-in, package.module:name."
    field: FieldInfo = option({}, help, group=group, metavar="NAME=VALUE")
    field.metadata.append(OptionsOf(registry))
    return field


def named_code(layer: Mapping[str, Any]) -> list[str]:
    """The plug-ins that a layer of settings names. A value may be a list of alternatives, as in a sweep."""
    values = [value for key, value in layer.items() if plain_key(key) in NAMING_CODE]
    texts = [text for value in values for text in (value if isinstance(value, list | tuple) else [value])]
    words = [word for text in texts if isinstance(text, str) for word in text.replace(",", " ").split()]
    return [trust.checked_name(word) for word in words if trust.names_code(word)]


def plain_key(key: str) -> str:
    return key.strip().lower().lstrip("-").replace("-", "_")


def flag_name(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def leaf_types(annotation: Any) -> list[Any]:
    """The types and literal values inside an annotation: `Literal["a"] | None` gives "a" and NoneType."""
    parts = get_args(annotation)
    return [leaf for part in parts for leaf in leaf_types(part)] if parts else [annotation]


class Settings(BaseModel):
    """Base of every settings class. Validators raise InputError or ValueError with a whole message."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, protected_namespaces=())

    rivals: ClassVar[Rivals] = ()
    """Groups of settings that exclude each other. One given in a later layer displaces the others."""

    @classmethod
    def resolve(cls, *layers: Mapping[str, Any], plugins: Iterable[str] = ()) -> Self:
        """Settings from layers of values, each overriding those before it. None means "not given".

        A layer that names code is refused unless `plugins`, which must come from the user, holds that name.
        """
        merged = cls.merge(*layers)
        trust.admit(named_code(merged), plugins)
        try:
            return cls(**{name: value for name, value in merged.items() if not cls._unsets(name, value)})
        except ValidationError as error:
            raise InputError(_explain(error)) from None

    @classmethod
    def migrated(cls, values: dict[str, Any]) -> dict[str, Any]:
        """A file's values in today's terms, whichever release wrote it."""
        return values

    @classmethod
    def merge(cls, *layers: Mapping[str, Any]) -> dict[str, Any]:
        """The layers as one, unchecked. A plug-in's options merge one by one, and go when it is replaced."""
        merged: dict[str, Any] = {}
        for layer in layers:
            given = cls.respell(layer)
            for group in cls.rivals:
                if not given.keys().isdisjoint(group):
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
            for name, field in cls.model_fields.items()
            for spelling in (name, *Flag.of(field).aliases)
        }

    @classmethod
    def respell(cls, layer: Mapping[str, Any]) -> dict[str, Any]:
        """The values that are given, under their settings' own names."""
        names = cls.spellings()
        given: dict[str, Any] = {}
        for key, value in layer.items():
            name = names.get(plain_key(key))
            if name is None:
                raise InputError(
                    f"There is no setting called {key!r}.{suggestion(key, names)} --help lists them all."
                )
            if name in given:
                raise InputError(f"{flag_name(name)} is given twice, once as {key!r}. Keep one.")
            if value is not None:
                given[name] = value
        return given

    @classmethod
    def option_tables(cls) -> dict[str, Registry]:
        """The settings that hold plug-ins' options, and the kind of plug-in of each."""
        return {
            name: mark.registry
            for name, field in cls.model_fields.items()
            for mark in field.metadata
            if isinstance(mark, OptionsOf)
        }

    @classmethod
    def _unsets(cls, name: str, value: Any) -> bool:
        """`--epsilon none` undoes an earlier layer, as neither a flag nor TOML can otherwise."""
        field = cls.model_fields[name]
        is_text = not {str, "none"}.isdisjoint(leaf_types(field.annotation))
        return (
            isinstance(value, str)
            and value.strip().lower() == "none"
            and field.default is None
            and not is_text
        )

    @model_validator(mode="before")
    @classmethod
    def _fill_options(cls, values: dict[str, Any]) -> dict[str, Any]:
        for name, registry in cls.option_tables().items():
            chosen = str(values.get(registry.kind, cls.model_fields[registry.kind].default))
            given = parse_options(values.get(name, {}), flag_name(name))
            values = values | {name: checked_options(registry, chosen, given)}
        return values

    @field_validator("*", mode="before")
    @classmethod
    def _tidy(cls, value: Any, info: ValidationInfo) -> Any:
        annotation = cls.model_fields[str(info.field_name)].annotation
        leaves = leaf_types(annotation)
        if isinstance(value, bool) and bool not in leaves:
            raise ValueError(f"{flag_name(str(info.field_name))} takes a value, not true or false.")
        if isinstance(value, str) and (get_origin(annotation) is Literal or value.strip().lower() in leaves):
            return value.strip().lower()
        return value


def _explain(error: ValidationError) -> str:
    """One sentence about the first setting that is wrong."""
    first = error.errors()[0]
    if first["type"] == "value_error":
        return str(first["ctx"]["error"])
    # A union fails once per member, and each failure names something that would have done.
    failures = [failure for failure in error.errors() if failure["loc"][:1] == first["loc"][:1]]
    wanted = dict.fromkeys(failure["msg"].split(", unable")[0].removeprefix("Input ") for failure in failures)
    return f"{flag_name(str(first['loc'][0]))} cannot be {first['input']!r}: it {', or it '.join(wanted)}."
