"""The files of a folder or an archive, behind one interface."""

import hashlib
import lzma
import os
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from io import BufferedIOBase
from pathlib import Path
from typing import IO, TypeVar, cast

from fedglad.core.errors import InputError
from fedglad.data.cache import kept_copy

MAX_DEPTH = 32
MAX_FILES = 20_000_000
MAX_EXPANSION = 200
ALWAYS_ALLOWED_BYTES = 1 << 30

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")

READ_ERRORS = (
    OSError,
    EOFError,
    RuntimeError,
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    lzma.LZMAError,
)
"""What reading a damaged, locked or encrypted file raises."""

_LITTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "icon\r", "lost+found"}
_UTF8_NAMES = 0x800

Member = TypeVar("Member")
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
        with self.open(name) as file:
            return read_limited(file, max_bytes)

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(ascii(self.stamps).encode()).hexdigest()


def read_limited(file: IO[bytes] | BufferedIOBase, max_bytes: int) -> bytes:
    content = bytearray()  # it grows with what is there: one read would allocate the whole limit
    while len(content) <= max_bytes and (chunk := file.read(1 << 16)):
        content += chunk
    if len(content) > max_bytes:
        raise OSError(f"it is above the limit of {max_bytes >> 20:,} MiB")
    return bytes(content)


def open_tree(path: Path, wanted: Wanted = lambda name: True) -> Tree:
    """List a folder, zip, tar or single file, without system litter and any name that is not `wanted`."""

    def keep(name: str) -> bool:
        litter = name.startswith(".") or name.lower() in _LITTER or name.endswith("Zone.Identifier")
        return not litter and wanted(name)

    if path.is_dir():
        return _folder(path, keep)
    if not path.is_file():
        raise InputError(f"There is no file or folder at {path}. Check the path.")
    if path.name.lower().endswith(TAR_SUFFIXES):
        return _tar(path, keep)
    if path.suffix.lower() == ".zip":
        return _zip(path, keep)
    return Tree(path.parent, {path.name: _stamp(path)}, lambda name: path.open("rb"))


def open_zip(path: Path) -> zipfile.ZipFile:
    try:
        archive = zipfile.ZipFile(path)
    except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError):
        raise _damaged(path) from None
    _check_expansion(path, sum(member.file_size for member in archive.infolist()))
    return archive


def _folder(path: Path, keep: Wanted) -> Tree:
    stamps: dict[str, object] = {}
    for name, entry in _walk(path, "", keep, (path.resolve(),)):
        stamps[name] = _stamp(entry)
        if len(stamps) > MAX_FILES:
            raise InputError(f"{path} holds more than {MAX_FILES:,} files. Give the dataset's own folder.")
    return Tree(path, dict(sorted(stamps.items())), lambda name: (path / name).open("rb"))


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
    members = _listed(path, ((_member_name(member), member) for member in archive.infolist()), keep)
    stamps: dict[str, object] = {name: (member.file_size, member.CRC) for name, member in members.items()}
    return Tree(path, stamps, lambda name: archive.open(members[name]))


def _tar(path: Path, keep: Wanted) -> Tree:
    """Nothing is unpacked, so no name can lead outside. A compressed tar is read from a plain copy."""
    try:
        plain = path
        if path.suffix.lower() != ".tar":
            with tarfile.open(path) as packed:
                stream = cast(IO[bytes], packed.fileobj)
                stream.seek(0)
                plain = kept_copy(path, "", stream, lambda size: _check_expansion(path, size))
        archive = tarfile.open(plain)  # noqa: SIM115 (the tree reads from it later)
        members = _listed(path, ((member.name, member) for member in archive if not member.isdir()), keep)
    except READ_ERRORS as error:
        raise (error if getattr(error, "errno", None) else _damaged(path)) from None
    _check_expansion(path, sum(member.size for member in members.values()))

    def open_member(name: str) -> IO[bytes]:
        with suppress(KeyError):
            if file := archive.extractfile(members[name]):
                return file
        raise OSError("it leads out of the archive, or is not a file")

    return Tree(path, dict.fromkeys(members, _stamp(path)), open_member)


def _listed(path: Path, members: Iterable[tuple[str, Member]], keep: Wanted) -> dict[str, Member]:
    found = {}
    for name, member in members:
        steps = [step for step in name.split("/") if step not in ("", ".")]
        if len(steps) > MAX_DEPTH:
            raise InputError(f"{path} is more than {MAX_DEPTH} folders deep. Pack the dataset's own folder.")
        if steps and not name.endswith("/") and all(map(keep, steps)):
            found["/".join(steps)] = member
    return {name: found[name] for name in sorted(found)}


def _check_expansion(archive: Path, expanded_bytes: int) -> None:
    if expanded_bytes > max(ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * archive.stat().st_size):
        raise InputError(
            f"{archive} expands to over {ALWAYS_ALLOWED_BYTES >> 30} GiB and {MAX_EXPANSION} times its size, "
            "which is the limit. If it is what you expect, save it again without compression."
        )


def _damaged(archive: Path) -> InputError:
    return InputError(f"{archive} is damaged or incomplete. Copy or download it again.")


def _member_name(member: zipfile.ZipInfo) -> str:
    name = member.filename
    if not name.isascii() and not member.flag_bits & _UTF8_NAMES:
        with suppress(UnicodeError):  # macOS writes UTF-8 without saying so
            name = name.encode("cp437").decode()
    return name.replace("\\", "/")
