"""Settings declared once, and read alike from flags, files and Python."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from inspect import isclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, get_args, get_origin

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
from pydantic_core import to_jsonable_python

from fedglad.config.plugins import checked_options, parse_options
from fedglad.core import trust
from fedglad.core.errors import InputError, suggestion
from fedglad.core.registry import Registry

Rivals = tuple[tuple[str, ...], ...]

NAMING_CODE = ("model", "objective", "method", "space", "features", "networks", "eval_mode")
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


def section() -> Any:
    """Declare a section: settings of their own class, which are given and stored beside the others."""
    return Field()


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
    """A command's settings, or one section of them. Flags, files and keywords know no sections.

    Validators raise InputError or ValueError with a whole message.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, protected_namespaces=())

    rivals: ClassVar[Rivals] = ()
    """Groups of settings that exclude each other. One given in a later layer displaces the others."""

    @classmethod
    @cache
    def sections(cls) -> dict[str, type["Settings"]]:
        kinds = {name: field.annotation for name, field in cls.model_fields.items()}
        return {name: kind for name, kind in kinds.items() if isclass(kind) and issubclass(kind, Settings)}

    @classmethod
    @cache
    def fields(cls) -> dict[str, FieldInfo]:
        """Every setting, whichever section holds it."""
        found: dict[str, FieldInfo] = {}
        for name, field in cls.model_fields.items():
            found |= cls.sections()[name].fields() if name in cls.sections() else {name: field}
        return found

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        """As `flat` would give them, before any that depend on other settings."""
        return {
            name: to_jsonable_python(field.default)
            for name, field in cls.fields().items()
            if not field.exclude
        }

    def flat(self, include: Collection[str] | None = None, *, exclude_none: bool = False) -> dict[str, Any]:
        """The values as JSON, without sections, as they are stored and sent."""
        values: dict[str, Any] = {}
        for name, value in self.model_dump(mode="json", exclude_none=exclude_none).items():
            values |= value if name in self.sections() else {name: value}
        return {name: value for name, value in values.items() if include is None or name in include}

    def but(self, **changes: Any) -> Self:
        """A copy with some settings changed, unchecked."""
        update = self._by_section(changes)
        return self.model_copy(
            update=update | {name: getattr(self, name).but(**update[name]) for name in self.sections()}
        )

    if not TYPE_CHECKING:  # so that our own code must name the section

        def __getattr__(self, name: str) -> Any:
            """A setting by its flag's name alone, which is how plug-ins read them."""
            for key, kind in self.sections().items():
                if name in kind.fields() or (name[0] != "_" and hasattr(kind, name)):
                    return getattr(getattr(self, key), name)
            return super().__getattr__(name)

    @classmethod
    def _by_section(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        rest = dict(values)
        return {
            key: {name: rest.pop(name) for name in kind.fields() if name in rest}
            for key, kind in cls.sections().items()
        } | rest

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
            raise InputError(_explain(error, cls.fields())) from None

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
            for name, field in cls.fields().items()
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
            for name, field in cls.fields().items()
            for mark in field.metadata
            if isinstance(mark, OptionsOf)
        }

    @classmethod
    def _unsets(cls, name: str, value: Any) -> bool:
        """`--epsilon none` undoes an earlier layer, as neither a flag nor TOML can otherwise."""
        field = cls.fields()[name]
        is_text = not {str, "none"}.isdisjoint(leaf_types(field.annotation))
        return (
            isinstance(value, str)
            and value.strip().lower() == "none"
            and field.default is None
            and not is_text
        )

    @model_validator(mode="before")
    @classmethod
    def _arrange(cls, values: dict[str, Any]) -> dict[str, Any]:
        for name, registry in cls.option_tables().items():
            if name not in cls.model_fields:
                continue
            chosen = str(values.get(registry.kind, cls.model_fields[registry.kind].default))
            given = parse_options(values.get(name, {}), flag_name(name))
            values = values | {name: checked_options(registry, chosen, given)}
        return cls._by_section(values)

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
