"""Settings as TOML files."""

import tomllib
from pathlib import Path
from typing import Any

import tomli_w

from fedglad.config.base import Settings, plain_key
from fedglad.errors import InputError
from fedglad.files import check_format, read_text, write_text

FORMAT = 1
MAX_BYTES = 1 << 20


def read_config(path: Path) -> dict[str, Any]:
    """The values in a settings file, which is `name = value` lines. Only plug-ins' options are tables."""
    try:
        values = tomllib.loads(read_text(path, MAX_BYTES))
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. Write one `name = value` a line, with text in straight "
            "quotes, and Windows paths in single ones."
        ) from None
    except RecursionError:
        raise InputError(f"{path} nests too deeply. Write one `name = value` a line.") from None
    check_format(path, values.pop("format", FORMAT), FORMAT)
    for name, value in values.items():
        if isinstance(value, dict) and not plain_key(name).endswith("options"):
            raise InputError(f"{path} has a table, [{name}]. Remove that line: settings stand at the top.")
    return values


def write_config(path: Path, settings: Settings) -> None:
    values = settings.model_dump(mode="json", exclude_none=True)
    write_text(path, tomli_w.dumps({"format": FORMAT} | {k: v for k, v in values.items() if v != {}}))
