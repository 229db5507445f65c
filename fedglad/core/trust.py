"""The gate through which outside code is loaded.

A plug-in is named `package.module:name`. The name can stand anywhere, in a stored run or a message, and does
nothing there: it is imported only after the user has allowed it, on the command line or from Python.
"""

import contextlib
import pkgutil
import re
import sys
import traceback
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from fedglad.core.errors import InputError

_DOTTED = r"[^\W\d]\w*(\.[^\W\d]\w*)*"
_allowed: set[str] = set()


def names_code(name: str) -> bool:
    return ":" in name


def checked_name(name: str) -> str:
    if not re.fullmatch(f"{_DOTTED}:{_DOTTED}", name.strip()) or name.partition(":")[0].endswith(".py"):
        raise InputError(
            f"Cannot read {name!r} as a plug-in. Write package.module:name, as Python imports it: "
            "mine:Thing for the class Thing in mine.py."
        )
    return name.strip()


def name_of(plugin: object) -> str:
    """The name under which a stored run, or another process, will find a class. A name is left as it is."""
    if isinstance(plugin, str):
        return plugin
    if not isinstance(plugin, type):
        raise InputError(
            f"A plug-in is given as a class or its name, and this is a {type(plugin).__name__} object. "
            "Pass the class itself, without calling it."
        )
    name = f"{plugin.__module__}:{plugin.__qualname__}"
    with contextlib.suppress(ImportError, AttributeError, ValueError):
        if pkgutil.resolve_name(name) is plugin:
            return name
    raise InputError(
        f"The class {plugin.__name__} cannot be found as {name}, so a run could not record it. "
        "Define it at the top level of a module, script or notebook."
    )


def admit(names: Sequence[str], plugins: Iterable[str]) -> None:
    """Let this process load `names`, if all are among the `plugins` that the user gave.

    The working folder is searched too, after the installed packages.
    """
    _require(names, set(map(checked_name, plugins)))
    _allowed.update(names)
    if names and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def load(name: str) -> Any:
    _require([name], _allowed)
    try:
        return pkgutil.resolve_name(name)
    except (Exception, SystemExit) as error:  # its module can fail in any way, or be a script
        frame = traceback.extract_tb(error.__traceback__)[-1]
        inside = Path(frame.filename).is_file() and frame.filename != pkgutil.__file__
        place = f" ({frame.filename}, line {frame.lineno})" if inside else ""
        raise InputError(
            f"Cannot load the plug-in {name}: {type(error).__name__}: {error}{place}. "
            "Check the name, and that its module imports: install it, or run from its folder."
        ) from error


def _require(names: Sequence[str], allowed: set[str]) -> None:
    for name in names:
        if name not in allowed:
            raise InputError(
                f"The settings name the plug-in {name}, and loading it would run its code. "
                f"If you trust it, add --plugin {name} (from Python, plugins=[{name!r}])."
            )
