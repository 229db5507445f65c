"""Fetching a file whole, or not at all."""

import hashlib
from collections.abc import Callable
from pathlib import Path

import requests
import urllib3

from stylegan_xl.errors import DownloadError
from stylegan_xl.storage import atomic_path, remove_abandoned

OnProgress = Callable[[int, int | None], None]

TIMEOUT_SECONDS = 30.0  # to connect, and between any two packets
MAX_BYTES = 16 * 2**30
CHUNK_BYTES = 2**18

_CUT_SHORT = "the connection broke before the end of the file"


class _Refused(Exception):
    """Why what the server sent is not the file."""


def fetch(
    url: str,
    path: Path,
    *,
    checksum: str | None = None,
    progress: OnProgress | None = None,
    validate: Callable[[Path], object] | None = None,
) -> Path:
    """Download `url` to `path`, unless a file is there already, and return `path`.

    The download takes that name only once it is whole, matches `checksum` ("md5:..." or "sha256:...") and
    has passed `validate`, which refuses a file by raising. `progress` is given the bytes done and the total,
    None while unknown.
    """
    path = Path(path)
    if path.is_file():
        return path
    try:
        remove_abandoned(path.parent)
        with atomic_path(path) as scratch:
            _receive(url, scratch, progress or (lambda done, total: None))
            if checksum:
                _compare(scratch, checksum)
            if validate:
                _validate(scratch, validate, path)
    except (_Refused, OSError, urllib3.exceptions.HTTPError) as error:
        raise DownloadError(
            f"Could not download {url}: {_cause(error)}. "
            f"Try again, or get the file another way and save it as {path}"
        ) from error
    return path


def _receive(url: str, scratch: Path, progress: OnProgress) -> None:
    headers = {"Accept-Encoding": "identity"}
    with (
        requests.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as reply,
        scratch.open("wb") as file,
    ):
        if reply.status_code != 200:
            raise _Refused(f"the server answered with status {reply.status_code}")
        length = reply.headers.get("Content-Length", "")
        total = int(length) if length.isdecimal() else None
        done = 0
        # Read raw, since some servers label a .gz file as an encoding, which would be undone.
        for chunk in reply.raw.stream(CHUNK_BYTES, decode_content=False):
            if not done and is_web_page(chunk):
                raise _Refused("the server sent a web page, perhaps a login or quota notice")
            done += file.write(chunk)
            if max(done, total or 0) > MAX_BYTES:
                raise _Refused(f"it is larger than the limit of {MAX_BYTES // 2**30} GiB")
            progress(done, total)
    if not done:
        raise _Refused("the server sent an empty file")
    if total is not None and done < total:  # urllib3 notices this itself only from version 2
        raise _Refused(_CUT_SHORT)
    if total is None:
        progress(done, done)


def is_web_page(start: bytes) -> bool:
    """Whether a file's first bytes are markup, which none of the files that we fetch is."""
    return start.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"<")


def _compare(scratch: Path, checksum: str) -> None:
    algorithm, _, expected = checksum.lower().partition(":")
    with scratch.open("rb") as file:
        found = hashlib.file_digest(file, lambda: hashlib.new(algorithm, usedforsecurity=False)).hexdigest()
    if found != expected:
        raise _Refused(f"its {algorithm} checksum is {found}, not {expected}")


def _validate(scratch: Path, validate: Callable[[Path], object], path: Path) -> None:
    try:
        validate(scratch)
    except Exception as error:
        reason = str(error).replace(str(scratch), path.name).rstrip(".")
        raise _Refused(f"what arrived is not the expected file ({reason})") from error


def _cause(error: Exception) -> str:
    if isinstance(error, requests.Timeout | urllib3.exceptions.TimeoutError):
        return f"the server sent nothing for {TIMEOUT_SECONDS:g} seconds"
    if isinstance(error, requests.exceptions.SSLError):
        return "no secure connection could be made"
    if isinstance(error, requests.ConnectionError):
        return "the server cannot be reached"
    if isinstance(error, urllib3.exceptions.HTTPError):
        return _CUT_SHORT
    return str(error).rstrip(".")
