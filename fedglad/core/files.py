"""Writing files atomically, reading small ones with limits, and telling our own outputs from other files."""

import csv
import io
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from filelock import FileLock, Timeout

from fedglad.core.errors import InputError
from fedglad_kernels.storage import SCRATCH_PREFIX as SCRATCH_PREFIX
from fedglad_kernels.storage import as_path as as_path
from fedglad_kernels.storage import atomic_path as atomic_path
from fedglad_kernels.storage import cache_folder as cache_folder

PathLike = str | os.PathLike[str]

MAX_JSON_BYTES = 64 << 20
PNG_KIND = "Software"
"""The key of the text in which a PNG states its kind."""

_BEFORE_KIND = rf'"kind"\s*:\s*"|<meta name="generator" content="|tEXt{PNG_KIND}'


@contextmanager
def atomic_folder(path: Path, mode: int = 0o777) -> Iterator[Path]:
    """Yield a new folder that takes the place of `path`, which is absent or empty, if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=SCRATCH_PREFIX, dir=path.parent) as scratch:
        (folder := Path(scratch, "content")).mkdir(mode)
        yield folder
        if path.exists():
            path.resolve().rmdir()
        shutil.move(folder, path.resolve())


def is_kind(path: Path, kind: str) -> bool:
    """Whether a JSON file, a page or a PNG states that it is of `kind`, such as "fedglad report".

    Judged by its first lines, so that a damaged or newer one is still recognised, and explained.
    """
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(4096).replace(b"\0", b"")
    return bool(re.search(f"({_BEFORE_KIND}){re.escape(kind)}".encode(), start))


def check_destination(path: Path, kind: str | None = None) -> None:
    """Refuse a path that cannot be written, or that holds anything but an earlier output of this `kind`.

    Call it before the work starts, for every path that the user chose or that follows from one.
    """
    if (path.exists() or path.is_symlink()) and not (kind and is_kind(path, kind)):
        whose = "is not an earlier output of this command" if kind else "this command replaces nothing"
        raise InputError(f"{path} exists, and {whose}. Choose another --out, or delete it.")
    above = next(folder for folder in path.absolute().parents if folder.exists())
    if not above.is_dir():
        raise InputError(f"{above} is a file, so it cannot hold {path.name}. Choose another --out.")


def write_text(path: Path, text: str) -> None:
    with atomic_path(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps(content, indent=2, allow_nan=False) + "\n")


def write_csv(path: Path, rows: Iterable[Iterable[object]]) -> None:
    """Text that a spreadsheet would take for a formula gets a leading apostrophe. None is an empty cell."""
    content = io.StringIO()
    csv.writer(content).writerows([_escape_formula(cell) for cell in row] for row in rows)
    with atomic_path(path) as scratch:
        scratch.write_text(content.getvalue(), encoding="utf-8", newline="")


def _escape_formula(cell: object) -> object:
    risky = isinstance(cell, str) and (
        cell.lstrip().startswith(tuple("=+-@")) or cell.startswith(("\t", "\r"))
    )
    return f"'{cell}" if risky else cell


def read_text(path: Path, max_bytes: int) -> str:
    """Text as editors save it: UTF-8 with or without a byte-order mark, or UTF-16, with any line ends."""
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(content) > max_bytes:
        raise InputError(f"{path} is larger than the limit of {max_bytes >> 20} MiB. Is it the right file?")
    try:
        return io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)).read()
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def read_json(path: Path, newest_format: int) -> dict[str, Any]:
    """One of our versioned JSON files."""
    text = read_text(path, MAX_JSON_BYTES)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict):
        raise InputError(f"{path} is damaged: it is not a JSON object. Restore it, or repeat the run.")
    check_format(path, content.get("format"), newest_format)
    return content


def check_format(path: Path, found: object, newest: int) -> None:
    if not isinstance(found, int) or found < 1:
        raise InputError(f"{path} has no valid format number. Is it a file that fedglad wrote?")
    if found > newest:
        raise InputError(
            f"{path} has format {found}, and this fedglad reads up to {newest}. Upgrade fedglad."
        )


@contextmanager
def claimed(folder: Path, remedy: str, mode: int = 0o777) -> Iterator[None]:
    """Keep other processes out of a folder, made with `mode` if need be. The system frees it if we die."""
    folder.mkdir(mode, parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another process is using {folder}. {remedy}") from None
    with lock:
        yield
