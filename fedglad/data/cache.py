"""Decoded images on disk, mapped into memory so that they may be larger than it.

An entry is a folder with one file of raw uint8 images for each split. Its index is written last, so an entry
whose writer was killed does not count, and the lock is the system's, which ends with its holder.
"""

import contextlib
import hashlib
import mmap
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO

import numpy as np
from filelock import FileLock
from pydantic import TypeAdapter

from fedglad.core.errors import InputError
from fedglad.core.files import atomic_path, cache_folder, read_json, write_json
from fedglad.data.conversion import Conversion
from fedglad.data.source import Role

FORMAT = 2
"""Raise this whenever the same files and options would decode to other pixels."""

IN_MEMORY_BYTES = 256 << 20
"""Arrays larger than this stay on disk."""

LIMIT_VARIABLE, LIMIT_GB = "FEDGLAD_CACHE_GB", 20
LIMITED = ("decoded", "unpacked", "features")
IN_USE_SECONDS = 3600
"""An entry that was used this lately stays, even beyond the limit: its run may open it again."""

_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # named from Python 3.13


@dataclass(frozen=True)
class Index:
    conversions: list[Conversion]
    counts: list[int]
    """Images in each split."""
    unreadable: dict[int, str]
    """Why each image that was left out could not be read."""
    inconsistency: str | None = None


Writer = Callable[[dict[Role, Path]], Index]


def private_folder(purpose: str) -> Path:
    """A cache folder that only its owner can enter, since it holds copies of their images."""
    folder = cache_folder(purpose)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def entry_name(*key: object) -> str:
    return hashlib.sha256(repr((FORMAT, *key)).encode()).hexdigest()[:32]


def note_use(entry: Path) -> None:
    """Mark an entry as used, and delete those that were used longest ago until the rest fit the limit."""
    given = os.environ.get(LIMIT_VARIABLE, "").strip() or str(LIMIT_GB)
    if not given.replace(".", "", 1).isdecimal():
        raise InputError(f"{LIMIT_VARIABLE} is {given!r}. Give a number of GB, such as 20, or unset it.")
    with contextlib.suppress(OSError):
        os.utime(entry)
    entries = []
    for path in (path for purpose in LIMITED for path in cache_folder(purpose).glob("[0-9a-f]" * 32 + "*")):
        with contextlib.suppress(OSError):  # another process may be deleting it
            if path.suffix in ("", ".safetensors"):
                size = sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path]))
                entries.append((path.stat().st_mtime, size, path))
    excess = sum(size for _, size, _ in entries) - float(given) * 1e9
    for used, size, path in sorted(entries):
        if excess > 0 and used < time.time() - IN_USE_SECONDS:
            with contextlib.suppress(OSError), FileLock(path.with_suffix(".lock"), timeout=0):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
                excess -= size


def kept_copy(
    archive: Path, member: str, content: IO[bytes], check: Callable[[int], None] = lambda size: None
) -> Path:
    """A file in the cache with something that cannot be mapped or read out of order where it is.

    `check` is shown its size as it grows.
    """
    status = archive.stat()
    path = private_folder("unpacked") / entry_name(
        archive.resolve(), member, status.st_size, status.st_ctime_ns
    )
    with FileLock(path.with_suffix(".lock")):
        if not path.is_file():
            with atomic_path(path) as scratch, scratch.open("wb") as file:
                while chunk := content.read(1 << 20):
                    check(file.tell())
                    file.write(chunk)
        note_use(path)
    return path


def cached(name: str | None, write: Writer) -> tuple[Index, list[np.ndarray]]:
    """The index and each split's images, after `write` if need be. Without a name, nothing is kept."""
    root = private_folder("decoded")
    if name is None:
        with tempfile.TemporaryDirectory(dir=root, ignore_cleanup_errors=True) as scratch:
            return _build(Path(scratch), write)
    with FileLock(root / f"{name}.lock"):
        try:
            opened = _open(root / name)
        except (OSError, LookupError, ValueError):  # absent, unfinished or damaged
            opened = _build(root / name, write)
        note_use(root / name)
    return opened


def _files(folder: Path) -> dict[Role, Path]:
    return {role: folder / f"{role.name.lower()}.uint8" for role in Role}


def _build(folder: Path, write: Writer) -> tuple[Index, list[np.ndarray]]:
    folder.mkdir(exist_ok=True)
    for path in (folder / "index.json", *_files(folder).values()):
        path.unlink(missing_ok=True)  # truncating would crash a process that still maps it
    write_json(folder / "index.json", {"format": FORMAT} | asdict(write(_files(folder))))
    return _open(folder)


def _open(folder: Path) -> tuple[Index, list[np.ndarray]]:
    index = TypeAdapter(Index).validate_python(read_json(folder / "index.json", FORMAT))
    shape = (index.conversions[0].channels, index.conversions[0].side, index.conversions[0].side)
    return index, [
        map_bytes(path).reshape(index.counts[role], *shape) for role, path in _files(folder).items()
    ]


def map_bytes(path: Path) -> np.ndarray:
    """A file as an array. Writing to the array leaves the file as it is."""
    if path.stat().st_size == 0:
        return np.empty(0, np.uint8)
    with path.open("rb") as file:
        if sys.platform == "linux":  # which otherwise refuses a private mapping larger than memory
            mapped = mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
        else:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    return np.frombuffer(mapped, np.uint8)
