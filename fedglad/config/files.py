"""Settings as TOML files."""

import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tomli_w

from fedglad.config.base import Section, plain_key
from fedglad.config.migration import as_recorded
from fedglad.core.errors import InputError
from fedglad.core.files import check_format, read_text, write_text

FORMAT = 1
MAX_BYTES = 1 << 20
MAX_DOTS = 256
"""In a line. The parser takes quadratic time over a dotted name."""
PRESET = "preset"

_WINDOWS_PATHS = "Windows paths in single ones: 'C:\\data'"


def read_config(path: Path) -> dict[str, Any]:
    """The values in a settings file, which is `name = value` lines. Only plug-ins' options are tables."""
    values = _parse(path)
    check_format(path, values.pop("format", FORMAT), FORMAT)
    for name, value in values.items():
        if plain_key(name).endswith("options"):
            continue
        if isinstance(value, dict):
            raise InputError(f"{path} has a table, [{name}]. Remove that line: settings stand at the top.")
        if any(set(text) & set("\b\t\n\f\r") for text in _texts(value)):  # "C:\temp" holds a tab
            raise InputError(
                f"In {path}, {name} = {value!r} holds a control character. "
                f"Between double quotes a backslash makes one, so put {_WINDOWS_PATHS}."
            )
    of_run = path.name == "config.toml" and path.with_name("metrics.jsonl").is_file()
    return as_recorded(values) if of_run else values


def was_stored(path: Path) -> bool:
    """Whether fedglad wrote the file, and so recorded every setting in it."""
    return "format" in _parse(path)


def pop_preset(values: dict[str, Any]) -> Any:
    return values.pop(next((key for key in values if plain_key(key) == PRESET), PRESET), None)


def write_config(path: Path, settings: Section) -> None:
    values = settings.flat(exclude_none=True)
    write_values(path, {name: value for name, value in values.items() if value != {}})


def write_values(path: Path, values: dict[str, Any]) -> None:
    write_text(path, tomli_w.dumps({"format": FORMAT} | values))


def _parse(path: Path) -> dict[str, Any]:
    text = read_text(path, MAX_BYTES)
    if not text.strip():
        raise InputError(f"{path} is empty. Save your settings in it, or leave --config out.")
    lines = text.split("\n")
    if any(line.count(".") > MAX_DOTS for line in lines):
        raise InputError(
            f"{path} has a line with over {MAX_DOTS} dots. Spread a long list over several lines."
        )
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise InputError(f"{path} nests too deeply. Write one `name = value` a line.") from None
    except ValueError as error:
        number = str(error).partition("(at line ")[2].partition(",")[0]
        line = lines[int(number) - 1] if number.isdigit() else text.rstrip().rpartition("\n")[2]
        raise InputError(  # `repr` shows a no-break space or another invisible culprit
            f"{path} is not valid TOML: {error}, in {line[:80]!r}. Write one `name = value` a line, with "
            f"numbers like 0.5, true and false in lower case, text in straight quotes, and {_WINDOWS_PATHS}."
        ) from None


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)
