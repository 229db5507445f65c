"""The limit on archives, and the unpacking of tar files, which cannot be read out of order."""

import gzip
import lzma
import shutil
import tarfile
import zlib
from pathlib import Path, PureWindowsPath

from filelock import FileLock

from fedglad.data.cache import entry_name, private_folder
from fedglad.errors import InputError

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")

MAX_EXPANSION = 200
ALWAYS_ALLOWED_BYTES = 1 << 30
_BYTES_PER_MEMBER = 4096  # what even an empty file takes on disk


def check_expansion(archive: Path, expanded_bytes: int) -> None:
    if expanded_bytes > max(ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * archive.stat().st_size):
        raise InputError(
            f"{archive} expands to over {ALWAYS_ALLOWED_BYTES >> 30} GiB and {MAX_EXPANSION} times its size, "
            "which is the limit. If it is what you expect, save it again without compression."
        )


def unpack_tar(archive: Path) -> Path:
    """The folder in the cache that holds the archive's files, filled on first use."""
    status = archive.stat()
    folder = private_folder("unpacked") / entry_name(
        str(archive.resolve()), status.st_size, status.st_mtime_ns
    )
    with FileLock(folder.with_suffix(".lock")):
        if not folder.is_dir():
            scratch = folder.with_suffix(".partial")
            shutil.rmtree(scratch, ignore_errors=True)  # left by a process that was killed
            scratch.mkdir()
            try:
                _extract(archive, scratch)
                scratch.rename(folder)
            except (tarfile.TarError, EOFError, gzip.BadGzipFile, zlib.error, lzma.LZMAError):
                raise InputError(f"{archive} is damaged or incomplete. Copy or download it again.") from None
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
    return folder


def _extract(archive: Path, folder: Path) -> None:
    expanded = 0
    with tarfile.open(archive) as members:
        for member in members:
            expanded += member.size + _BYTES_PER_MEMBER
            check_expansion(archive, expanded)
            if member.isdir():
                continue
            name = PureWindowsPath(member.name)  # which understands both kinds of slash, and drives
            if not member.isfile() or name.anchor or ".." in name.parts:
                raise InputError(
                    f"{archive} holds {member.name!r}, which is a link or leads out of the archive. "
                    "Unpack it yourself, and give the folder."
                )
            target = folder.joinpath(*name.parts)
            target.parent.mkdir(parents=True, exist_ok=True)
            content = members.extractfile(member)
            assert content is not None
            with target.open("wb") as file:
                shutil.copyfileobj(content, file)
