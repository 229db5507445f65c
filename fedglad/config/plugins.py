"""A plug-in's own options: the keyword-only parameters of its class, typed by their annotations."""

import inspect
import json
from collections.abc import Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, get_type_hints

import tomli_w
from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError

from fedglad.core.errors import InputError, suggestion
from fedglad.core.registry import Registry
from fedglad.core.trust import names_code

_STORABLE = "numbers, text, booleans, paths, or lists of these"


@dataclass(frozen=True)
class Option:
    adapter: TypeAdapter[Any]
    default: Any

    def checked(self, value: Any) -> Any:
        """The value in the option's type. Raises ValueError with the reason."""
        try:
            value = self.adapter.validate_python(value)
        except ValidationError as error:
            wanted = error.errors()[0]["msg"].split(", unable")[0]
            raise ValueError(wanted.replace("Input ", "it ", 1)) from None
        try:
            tomli_w.dumps({"value": self.adapter.dump_python(value, mode="json")})
        except (TypeError, ValueError):
            raise ValueError(f"config.toml stores only {_STORABLE}") from None
        return value

    def takes(self, value: Any) -> bool:
        try:
            self.checked(value)
        except ValueError:
            return False
        return True


def parse_options(given: Any, flag: str) -> dict[str, Any]:
    """A table, or the words `name=value` of the command line, where a list is written `[1,2]`."""
    if isinstance(given, Mapping):
        return {str(name).replace("-", "_"): value for name, value in given.items()}
    options: dict[str, Any] = {}
    for word in given if isinstance(given, list | tuple) else [given]:
        name, equals, text = str(word).partition("=")
        if not equals:
            raise InputError(f"{flag} takes NAME=VALUE, not {word!r}.")
        try:
            options[name.strip().replace("-", "_")] = json.loads(text) if text.startswith("[") else text
        except (ValueError, RecursionError):
            raise InputError(f'{flag} cannot read the list {text}. Write [1,2] or ["a","b"].') from None
    return options


def checked_options(registry: Registry, name: str, given: dict[str, Any]) -> dict[str, Any]:
    """Every option that the plug-in will be called with, defaults included, so that a run records them."""
    flag = f"--{registry.kind}-options"
    if given and not names_code(name):
        raise InputError(f"{flag} is for plug-ins, and {name} is not one. --help lists our own settings.")
    declared = declared_options(registry, name)
    for unknown in given.keys() - declared.keys():
        raise InputError(
            f"{name} has no option called {unknown!r}.{suggestion(unknown, declared)} Its options, "
            f"the parameters after `*` in its __init__, are: {', '.join(declared) or 'none'}."
        )
    options = {}
    for key, option in declared.items():
        value = given.get(key, option.default)
        if value is inspect.Parameter.empty:
            raise InputError(f"{name} needs a value for {key}. Give {flag} {key}=VALUE.")
        if option.default is None and str(value).lower() == "none":
            continue  # TOML cannot store None, and the default supplies it
        try:
            options[key] = option.checked(value)
        except ValueError as error:
            raise InputError(f"The option {key} of {name} cannot be {value!r}: {error}.") from None
    return options


def declared_options(registry: Registry, name: str) -> dict[str, Option]:
    if not names_code(name):
        return {}
    constructor = inspect.unwrap(registry.load(name).__init__)
    parameters = inspect.signature(constructor).parameters.values()
    try:
        return {
            parameter.name: Option(_adapter(parameter, constructor.__globals__), parameter.default)
            for parameter in parameters
            if parameter.kind is parameter.KEYWORD_ONLY
        }
    except (NameError, PydanticUserError) as error:
        raise InputError(
            f"Cannot read the options of {name}: {str(error).splitlines()[0].split('. ')[0]}. "
            f"Annotate them as {_STORABLE}."
        ) from error


def _adapter(parameter: inspect.Parameter, namespace: dict[str, Any]) -> TypeAdapter[Any]:
    """An option without an annotation has the type of its default."""
    hint, default = parameter.annotation, parameter.default
    if hint is parameter.empty:
        hint = Any if default is None or default is parameter.empty else type(default)
    # Resolved alone, because the other parameters' types may be imported only for type checkers.
    hints = get_type_hints(SimpleNamespace(__annotations__={"hint": hint}), namespace, include_extras=True)
    return TypeAdapter(hints["hint"], config=ConfigDict(allow_inf_nan=False))
