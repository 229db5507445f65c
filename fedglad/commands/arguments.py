"""Keywords that hold Python objects, where a flag could only hold a name."""

import os
from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np

from fedglad.config.base import NAMING_CODE, named_code
from fedglad.config.resolution import Settings
from fedglad.core import trust
from fedglad.core.errors import InputError
from fedglad.data.readers.python import PythonData

Plugins = Iterable[str | type]
Kind = TypeVar("Kind", bound=Settings)

NAMING_DATA = ("dataset", "data_path", "client_dirs")


def split_data(options: dict[str, Any]) -> tuple[dict[str, Any], PythonData | None]:
    """The settings that are given, as a file would hold them, and any data that is given in memory."""
    given = {name: value for name, value in options.items() if not _is_absent(value)}
    dataset = None if isinstance(given.get("dataset"), str | os.PathLike) else given.pop("dataset", None)
    clients, classes = given.pop("clients", None), given.pop("classes", None)
    in_memory = dataset is not None or clients is not None
    if classes is not None and not in_memory:
        raise InputError("classes= names the labels of data that is given in memory. Files name their own.")
    given = {name: _plain(name, value) for name, value in given.items()}
    return given, PythonData(dataset, clients, classes) if in_memory else None


def allowed(plugins: Plugins, given: dict[str, Any]) -> list[str]:
    """The code that may be loaded: that which the caller lists, or names in a setting."""
    listed = [plugins] if isinstance(plugins, str | type) else plugins
    return [*map(trust.name_of, listed), *named_code(given)]


def load(kind: type[Kind], options: dict[str, Any], plugins: Plugins = ()) -> tuple[Kind, PythonData | None]:
    """Data in memory replaces any that the `preset` or `config` among the options names."""
    given, data = split_data(options)
    preset, config = given.pop("preset", None), given.pop("config", None)
    return kind.load(given, preset, config, allowed(plugins, given), NAMING_DATA if data else ()), data


def _is_absent(value: Any) -> bool:
    return value is None or (isinstance(value, tuple) and not value)


def _plain(name: str, value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, list | tuple | range):
        return [_plain(name, item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return trust.name_of(value) if name in NAMING_CODE else value
