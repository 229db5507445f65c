"""The files of a folder or an archive, behind one interface."""

import hashlib
import lzma
import os
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO

from fedglad.data.archives import TAR_SUFFIXES, check_expansion, unpack_tar
from fedglad.errors import InputError

MAX_DEPTH = 32
MAX_FILES = 20_000_000

READ_ERRORS = (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, lzma.LZMAError)
"""What reading a damaged, locked or encrypted file raises."""

_LITTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "icon\r", "lost+found"}
_UTF8_NAMES = 0x800

Wanted = Callable[[str], bool]


@dataclass(frozen=True, eq=False)
class Tree:
    path: Path
    """The folder or archive, as messages call it."""
    stamps: dict[str, object]
    """For each file's relative path, in sorted order, something that changes when its content does."""
    open: Callable[[str], IO[bytes]]

    def where(self, name: str) -> str:
        return f"{self.path}/{name}"

    def read(self, name: str, max_bytes: int) -> bytes:
        """A whole file. Raises one of READ_ERRORS."""
        content = bytearray()
        with self.open(name) as file:
            while len(content) <= max_bytes and (chunk := file.read(1 << 16)):
                content += chunk
        if len(content) > max_bytes:
            raise OSError(f"it is above the limit of {max_bytes >> 20:,} MiB")
        return bytes(content)

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(ascii(self.stamps).encode()).hexdigest()


def open_tree(path: Path, wanted: Wanted = lambda name: True) -> Tree:
    """List a folder, zip, tar or single file, without system litter and any name that is not `wanted`."""

    def keep(name: str) -> bool:
        litter = name.startswith(".") or name.lower() in _LITTER or name.endswith("Zone.Identifier")
        return not litter and wanted(name)

    if path.is_dir():
        return _folder(path, path, keep)
    if not path.is_file():
        raise InputError(f"There is no file or folder at {path}. Check the path.")
    if path.name.lower().endswith(TAR_SUFFIXES):
        return _folder(path, unpack_tar(path), keep)
    if path.suffix.lower() == ".zip":
        return _zip(path, keep)
    return Tree(path.parent, {path.name: _stamp(path)}, lambda name: path.open("rb"))


def open_zip(path: Path) -> zipfile.ZipFile:
    try:
        archive = zipfile.ZipFile(path)
    except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError):
        raise InputError(f"{path} is damaged or incomplete. Copy or download it again.") from None
    check_expansion(path, sum(member.file_size for member in archive.infolist()))
    return archive


def _folder(path: Path, folder: Path, keep: Wanted) -> Tree:
    stamps: dict[str, object] = {}
    for name, entry in _walk(folder, "", keep, (folder.resolve(),)):
        stamps[name] = _stamp(entry)
        if len(stamps) > MAX_FILES:
            raise InputError(f"{path} holds more than {MAX_FILES:,} files. Give the dataset's own folder.")
    return Tree(path, dict(sorted(stamps.items())), lambda name: (folder / name).open("rb"))


def _walk(
    folder: Path, prefix: str, keep: Wanted, above: tuple[Path, ...]
) -> Iterator[tuple[str, os.DirEntry]]:
    """Follows links, except back into a folder above. A broken link is listed, so that it gets reported."""
    if len(above) > MAX_DEPTH:
        raise InputError(f"{folder} is more than {MAX_DEPTH} folders deep. Give the dataset's own folder.")
    with os.scandir(folder) as listing:
        entries = [entry for entry in listing if keep(entry.name)]
    for entry in entries:
        if entry.is_dir():
            if (real := Path(entry).resolve()) not in above:
                yield from _walk(Path(entry), f"{prefix}{entry.name}/", keep, (*above, real))
        elif entry.is_file() or not Path(entry).exists():
            yield prefix + entry.name, entry


def _stamp(file: Path | os.DirEntry) -> object:
    try:
        status = file.stat()
    except OSError:
        return None
    # Unlike the time of modification, the time of change cannot be carried over by a copy.
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _zip(path: Path, keep: Wanted) -> Tree:
    archive = open_zip(path)
    members = {}
    for member in archive.infolist():
        name = _member_name(member)
        steps = [step for step in name.split("/") if step not in ("", ".")]
        if len(steps) > MAX_DEPTH:
            raise InputError(f"{path} is more than {MAX_DEPTH} folders deep. Zip the dataset's own folder.")
        if steps and not name.endswith("/") and all(map(keep, steps)):
            members["/".join(steps)] = member
    stamps: dict[str, object] = {
        name: (members[name].file_size, members[name].CRC) for name in sorted(members)
    }
    return Tree(path, stamps, lambda name: archive.open(members[name]))


def _member_name(member: zipfile.ZipInfo) -> str:
    name = member.filename
    if not name.isascii() and not member.flag_bits & _UTF8_NAMES:
        with suppress(UnicodeError):  # macOS writes UTF-8 without saying so
            name = name.encode("cp437").decode()
    return name.replace("\\", "/")
