"""What tables and plots call a sweep's settings and their values."""

import re
from typing import Any

UNSET = "none"
"""The coordinate of `--epsilon none`. It is None where an axis does not apply, as --beta beside --bias."""

METHOD_AXES = ("method", "preset")
"""Their values name what is compared, and need no heading."""

_TITLES = {
    "beta": "Dirichlet β",
    "budget": "images in all",
    "epsilon": "ε",
    "frac": "share of clients",
    "ipc": "images per class",
    "nworkers": "clients",
    "res": "image size",
}


def heading(name: str) -> str:
    """A setting, as files name it."""
    return name.replace("_options.", ".")


def title(name: str) -> str:
    """A setting, in words."""
    return _TITLES.get(name) or re.sub("[._]", " ", heading(name))


def show(value: Any) -> str:
    if isinstance(value, list | tuple):
        return " ".join(map(show, value))
    if isinstance(value, bool):
        return "on" if value else "off"
    return "" if value is None else str(value).removesuffix(".0" if isinstance(value, float) else "")


def describe(coordinates: dict[str, Any]) -> str:
    """For a log or a folder's name: method=fedavg, ipc=10."""
    given = {name: value for name, value in coordinates.items() if value is not None}
    return ", ".join(f"{heading(name)}={show(value)}" for name, value in given.items())


def in_words(coordinates: dict[str, Any]) -> str:
    """For a reader: fedavg, images per class = 10, no soft labels."""
    names = sorted(coordinates, key=lambda name: name not in METHOD_AXES)
    return ", ".join(_phrase(name, coordinates[name]) for name in names if coordinates[name] is not None)


def _phrase(name: str, value: Any) -> str:
    if name in METHOD_AXES:
        return show(value)
    if value is False or value == UNSET:
        return "no privacy" if name == "epsilon" else f"no {title(name)}"
    return title(name) if value is True else f"{title(name)} = {show(value)}"
