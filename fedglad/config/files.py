"""Settings as TOML files."""

import itertools
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import tomli_w

from fedglad.config.base import Settings, plain_key
from fedglad.config.data import as_recorded
from fedglad.core.errors import InputError
from fedglad.core.files import check_format, read_text, write_text

FORMAT = 1
MAX_BYTES = 1 << 20
MAX_DEPTH = 8
MAX_WORD = 200
"""The characters in a name or a number."""
PRESET = "preset"

Presets = Callable[[str], Mapping[str, Any]]

# Closing quotes are optional, so that the scan stays linear in a file that lacks them.
_TEXT_OR_COMMENT = re.compile(
    r'''"""(?:\\.|[^\\])*?(?:"{3,5}|\\?\Z)|"(?:\\.|[^"\\\n])*"?|'''
    r"""'''.*?(?:'{3,5}|\Z)|'[^'\n]*'?|#[^\n]*""",
    re.DOTALL,
)
_WINDOWS_PATHS = "Windows paths in single ones: 'C:\\data'"


def read_config(path: Path) -> dict[str, Any]:
    """The values in a settings file, which is `name = value` lines. Only plug-ins' options are tables."""
    text = read_text(path, MAX_BYTES)
    if not text.strip():
        raise InputError(f"{path} is empty. Save your settings in it, or leave --config out.")
    _check_limits(path, text)
    try:
        values = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{path} is not valid TOML: {error}{_quote_line(text, error)}. Write one `name = value` a line, "
            "with numbers like 0.5, true and false in lower case, text in straight quotes, "
            f"and {_WINDOWS_PATHS}."
        ) from None
    check_format(path, values.pop("format", FORMAT), FORMAT)
    for name, value in values.items():
        if plain_key(name).endswith("options"):
            continue
        if isinstance(value, dict):
            raise InputError(f"{path} has a table, [{name}]. Remove that line: settings stand at the top.")
        if any(re.search(r"[\b\t\n\f\r]", text) for text in _texts(value)):  # "C:\temp" holds a tab
            raise InputError(
                f"In {path}, {name} = {value!r} holds a control character. "
                f"Between double quotes a backslash makes one, so put {_WINDOWS_PATHS}."
            )
    of_run = path.name == "config.toml" and path.with_name("metrics.jsonl").is_file()
    return as_recorded(values) if of_run else values


def stored_layers(
    values: dict[str, Any], preset: str | None, presets: Presets | None
) -> list[Mapping[str, Any]]:
    """A preset's values, then a file's. The file may name the preset, unless the caller does."""
    if presets is None:
        return [values]
    named = pop_preset(values)
    chosen = preset or named
    return [presets(str(chosen)) if chosen else {}, values]


def pop_preset(values: dict[str, Any]) -> Any:
    return values.pop(next((key for key in values if plain_key(key) == PRESET), PRESET), None)


def write_config(path: Path, settings: Settings) -> None:
    values = settings.flat(exclude_none=True)
    write_values(path, {name: value for name, value in values.items() if value != {}})


def write_values(path: Path, values: dict[str, Any]) -> None:
    write_text(path, tomli_w.dumps({"format": FORMAT} | values))


def _check_limits(path: Path, text: str) -> None:
    """Before parsing, which recurses into brackets and takes quadratic time over a dotted name."""
    bare = _TEXT_OR_COMMENT.sub(" ", text)
    depths = itertools.accumulate(1 if bracket in "[{" else -1 for bracket in re.findall(r"[][{}]", bare))
    dots = (part.count(".") for part in re.split(r"[=,\n]", bare))
    if max(depths, default=0) > MAX_DEPTH or max(dots) >= MAX_DEPTH:
        raise InputError(
            f"{path} nests too deeply: the limit is {MAX_DEPTH} levels. Write one `name = value` a line."
        )
    if max(map(len, re.findall(r"\w+", bare)), default=0) > MAX_WORD:
        raise InputError(f"{path} has a name or number of over {MAX_WORD} characters. Is it the right file?")


def _quote_line(text: str, error: tomllib.TOMLDecodeError) -> str:
    """As `repr` writes it, which shows a no-break space or another invisible culprit."""
    place = re.search(r"\(at line (\d+),", str(error))
    line = text.split("\n")[int(place[1]) - 1] if place else text.rstrip().rpartition("\n")[2]
    return f", in {line[:80]!r}"


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)
