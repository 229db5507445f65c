"""A plug-in's own options: the keyword-only parameters of its class, typed by their annotations."""

import inspect
import json
from collections.abc import Mapping
from typing import Any, get_type_hints

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError

from fedglad.errors import InputError, suggestion
from fedglad.registry import Registry
from fedglad.trust import names_code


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
    if not names_code(name):
        if given:
            raise InputError(f"{flag} is for plug-ins, and {name} is built in. Its settings are in --help.")
        return {}
    declared = _declared(registry.load(name), name)
    for unknown in given.keys() - declared.keys():
        raise InputError(
            f"{name} has no option called {unknown!r}.{suggestion(unknown, declared)} "
            f"Its options are: {', '.join(declared) or 'none'}."
        )
    options = {}
    for option, (adapter, default) in declared.items():
        value = given.get(option, default)
        if value is inspect.Parameter.empty:
            raise InputError(f"{name} needs a value for {option}. Give {flag} {option}=VALUE.")
        if value is None and default is None:  # TOML cannot store it, and the default supplies it
            continue
        try:
            options[option] = adapter.validate_python(value)
        except ValidationError as error:
            wanted = error.errors()[0]["msg"].split(", unable")[0].replace("Input ", "it ", 1)
            raise InputError(f"The option {option} of {name} cannot be {value!r}: {wanted}.") from None
        if options[option] is None:
            raise InputError(f"The option {option} of {name} cannot be None, which is not its default.")
    return options


def _declared(plugin: type, name: str) -> dict[str, tuple[TypeAdapter[Any], Any]]:
    """Each option's type and default. One without an annotation has the type of its default."""
    constructor = plugin.__init__  # type: ignore[misc]
    declared = {}
    try:
        hints = get_type_hints(constructor, include_extras=True)
        for parameter in inspect.signature(constructor).parameters.values():
            if parameter.kind is parameter.KEYWORD_ONLY:
                default = parameter.default
                hint = hints.get(parameter.name, Any if default in (None, parameter.empty) else type(default))
                declared[parameter.name] = TypeAdapter(hint, config=ConfigDict(allow_inf_nan=False)), default
    except (NameError, PydanticUserError) as error:
        raise InputError(
            f"Cannot read the options of {name}: {str(error).splitlines()[0].split('. ')[0]}. "
            "Annotate them as numbers, text, booleans, paths, or lists of these."
        ) from error
    return declared
