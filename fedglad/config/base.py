"""Settings declared once, and read alike from flags, files and Python."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator
from pydantic.fields import FieldInfo

from fedglad.errors import InputError, suggestion

Rivals = tuple[tuple[str, ...], ...]


@dataclass(frozen=True)
class Flag:
    """How a setting appears on the command line."""

    group: str
    aliases: tuple[str, ...]
    metavar: str | None

    @staticmethod
    def of(field: FieldInfo) -> "Flag":
        return next(item for item in field.metadata if isinstance(item, Flag))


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


def flag_name(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def leaf_types(annotation: Any) -> list[Any]:
    """The types and literal values inside an annotation: `Literal["a"] | None` gives "a" and NoneType."""
    parts = get_args(annotation)
    return [leaf for part in parts for leaf in leaf_types(part)] if parts else [annotation]


class Settings(BaseModel):
    """Base of every settings class. Validators raise InputError or ValueError with a whole message."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    rivals: ClassVar[Rivals] = ()
    """Groups of settings that exclude each other. One given in a later layer displaces the others."""

    @classmethod
    def resolve(cls, *layers: Mapping[str, Any]) -> Self:
        """Settings from layers of values, each overriding those before it. None means "not given"."""
        merged: dict[str, Any] = {}
        for layer in layers:
            given = cls._respell(layer)
            for group in cls.rivals:
                if not given.keys().isdisjoint(group):
                    merged = {name: value for name, value in merged.items() if name not in group}
            merged |= given
        try:
            return cls(**merged)
        except ValidationError as error:
            raise InputError(_explain(error)) from None

    @classmethod
    def _respell(cls, layer: Mapping[str, Any]) -> dict[str, Any]:
        names = {
            spelling.lower(): name
            for name, field in cls.model_fields.items()
            for spelling in (name, *Flag.of(field).aliases)
        }
        given: dict[str, Any] = {}
        for key, value in layer.items():
            name = names.get(key.lower().lstrip("-").replace("-", "_"))
            if name is None:
                raise InputError(
                    f"There is no setting called {key!r}.{suggestion(key, names)} --help lists them all."
                )
            if name in given:
                raise InputError(f"{flag_name(name)} is given twice, once as {key!r}. Keep one.")
            if value is not None:
                given[name] = value
        return given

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
