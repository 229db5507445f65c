"""How a setting is declared: once, in a section, for flags, files and Python alike."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cache
from inspect import isclass
from pathlib import Path
from types import NoneType
from typing import TYPE_CHECKING, Any, ClassVar, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from fedglad.config.plugins import checked_options, parse_options
from fedglad.core import trust
from fedglad.core.files import as_path
from fedglad.core.registry import Registry

Values = Mapping[str, Any]
"""Settings by name, without sections."""
Rivals = tuple[tuple[str, ...], ...]

NAMING_CODE = ("model", "objective", "method", "space", "features", "networks", "eval_mode")
"""The settings whose value can name a plug-in."""


@dataclass(frozen=True)
class Condition:
    text: str
    """As it follows "needs" or "with": "--epsilon", "a method that makes images"."""
    holds: Callable[[Values], object]


@dataclass
class Flag:
    """What a setting declares besides its type, default and bounds."""

    heading: str = ""
    """Under which the help lists it, if not its section's."""
    aliases: tuple[str, ...] = ()
    metavar: str | None = None
    needs: tuple[Condition, ...] = ()
    """Unless all of these hold, it has no effect, and the user may not give it."""
    names: Registry | None = None
    """Where its value is looked up."""
    options_of: Registry | None = None
    """The kind of plug-in whose options it holds."""

    @staticmethod
    def of(field: FieldInfo) -> "Flag":
        return next(item for item in field.metadata if isinstance(item, Flag))


def option(default: Any, help: str, **more: Any) -> Any:
    """Declare a setting. The keywords are `Flag`'s and those of pydantic's `Field`, such as `ge`."""
    flag = Flag(**{name: more.pop(name) for name in Flag.__annotations__ if name in more})
    field: FieldInfo = Field(default, description=help, **more)
    field.metadata.append(flag)
    return field


def section() -> Any:
    """Declare a section: settings of their own class, which are given and stored beside the others."""
    return Field()


def plugin_options(registry: Registry) -> Any:
    """Declare the setting `KIND_options`, which holds the options of the plug-in that `KIND` names."""
    help = f"Options of your own --{registry.kind}, which is named as package.module:Class."
    return option({}, help, heading="Plug-ins", metavar="NAME=VALUE", options_of=registry)


def is_on(value: Any) -> bool:
    """Zero is a value like any other, so this is not `bool`."""
    return value is not False and value not in (None, (), [], {})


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


class Section(BaseModel):
    """Settings that belong together. Validators raise InputError or ValueError with a whole message."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, protected_namespaces=()
    )

    heading: ClassVar[str] = "Options"
    rivals: ClassVar[Rivals] = ()
    """Settings that exclude each other, with those of any sections. One displaces the others."""

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        for flag in map(Flag.of, cls.fields().values()):
            flag.heading = flag.heading or cls.heading
        inner = [group for kind in cls.sections().values() for group in kind.rivals]
        cls.rivals = tuple(dict.fromkeys([*cls.rivals, *inner]))

    @classmethod
    @cache
    def sections(cls) -> dict[str, type["Section"]]:
        kinds = {name: field.annotation for name, field in cls.model_fields.items()}
        return {name: kind for name, kind in kinds.items() if isclass(kind) and issubclass(kind, Section)}

    @classmethod
    @cache
    def fields(cls) -> dict[str, FieldInfo]:
        """Every setting, whichever section holds it."""
        found: dict[str, FieldInfo] = {}
        for name, field in cls.model_fields.items():
            found |= cls.sections()[name].fields() if name in cls.sections() else {name: field}
        return found

    @classmethod
    def option_tables(cls) -> dict[str, Registry]:
        """The settings that hold plug-ins' options, and the kind of plug-in of each."""
        return {name: kind for name, field in cls.fields().items() if (kind := Flag.of(field).options_of)}

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        """As `flat` would give them, before any that depend on other settings."""
        stored = {name: field.default for name, field in cls.fields().items() if not field.exclude}
        return dict(to_jsonable_python(stored))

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
    def _off(cls, name: str) -> Any:
        """A setting's value while its rival is in use."""
        leaves = leaf_types((field := cls.fields()[name]).annotation)
        return None if NoneType in leaves else False if bool in leaves else field.default

    @model_validator(mode="before")
    @classmethod
    def _arrange(cls, values: dict[str, Any]) -> dict[str, Any]:
        for group in cls.rivals:
            used = [name for name in group if is_on(values.get(name)) and values[name] != cls._off(name)]
            if len(used) > 1:
                raise ValueError(f"{' and '.join(map(flag_name, used))} exclude each other. Give only one.")
            values = {name: cls._off(name) for name in group if used} | values
        for name, registry in cls.option_tables().items():
            if name in cls.model_fields:
                chosen = str(values.get(registry.kind, cls.model_fields[registry.kind].default))
                given = parse_options(values.get(name, {}), flag_name(name))
                values = values | {name: checked_options(registry, chosen, given)}
        return cls._by_section(values)

    @field_validator("*", mode="before")
    @classmethod
    def _tidy(cls, value: Any, info: ValidationInfo) -> Any:
        leaves = leaf_types(cls.model_fields[str(info.field_name)].annotation)
        if isinstance(value, bool) and bool not in leaves:
            raise ValueError(f"{flag_name(str(info.field_name))} takes a value, not true or false.")
        choices = {str(leaf): leaf for leaf in leaves if type(leaf) in (str, int)}
        if isinstance(value, str) and value.strip().lower() in choices:
            return choices[value.strip().lower()]
        if isinstance(value, str | Path) and Path in leaves:  # a shell leaves the ~ of --out=~/run
            return str(as_path(value))
        return value
