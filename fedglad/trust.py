"""The gate through which outside code is loaded.

A plug-in is named `package.module:name`. The name can stand anywhere, in a stored run or a message, and does
nothing there: it is imported only after the user has allowed it, on the command line or from Python.
"""

import pkgutil
import re
import sys
import traceback
from pathlib import Path
from typing import Any

from fedglad.errors import InputError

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


def refusal(name: str) -> InputError:
    return InputError(
        f"The settings name the plug-in {name}, and loading it would run its code. "
        f"If you trust it, add --plugin {name} (from Python, plugins=[{name!r}])."
    )


def allow(name: str) -> None:
    """Let this process load `name`. The working folder is searched too, after the installed packages."""
    _allowed.add(checked_name(name))
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def load(name: str) -> Any:
    if name not in _allowed:
        raise refusal(name)
    try:
        return pkgutil.resolve_name(name)
    except Exception as error:  # its module can fail in any way
        frame = traceback.extract_tb(error.__traceback__)[-1]
        inside = Path(frame.filename).is_file() and frame.filename != pkgutil.__file__
        place = f" ({frame.filename}, line {frame.lineno})" if inside else ""
        raise InputError(
            f"Cannot load the plug-in {name}: {type(error).__name__}: {error}{place}. "
            "Check the name, and that its module imports: install it, or run from its folder."
        ) from error
