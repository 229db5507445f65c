"""Downloads, through pooch."""

import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fedglad.core.errors import InputError
from fedglad.core.files import SCRATCH_PREFIX, atomic_path
from fedglad.events import Listener, Progress

TIMEOUT_SECONDS = 30.0  # to connect, and between any two packets
MAX_BYTES = 16 << 30
ABANDONED_SECONDS = 24 * 3600


@dataclass
class DownloadBar:
    """The part of tqdm's interface that pooch calls. It emits events, and stops an endless download."""

    name: str
    listener: Listener
    total: int = 0
    """0 if the server does not say."""
    done: int = 0

    def update(self, count: int) -> None:
        self.done += count
        if max(self.done, self.total) > MAX_BYTES:
            raise OSError(f"it is larger than the limit of {MAX_BYTES >> 30} GiB")
        if not self.total or self.done < self.total:
            self.listener(Progress(f"Downloading {self.name}", self.done, self.total or None, "B"))

    def reset(self) -> None:
        """Pooch calls this at the end, and then counts the whole file again."""

    def close(self) -> None:
        size = self.total or self.done
        self.listener(Progress(f"Downloading {self.name}", size, size, "B"))


def download(url: str, path: Path, md5: str, listener: Listener) -> None:
    """Fetch `url` unless `path` is there already. The file takes that name only if its checksum matches."""
    import pooch  # slow to import, and seldom needed

    if path.is_file():
        return
    receive = pooch.HTTPDownloader(
        DownloadBar(path.name, listener),
        chunk_size=1 << 18,
        timeout=TIMEOUT_SECONDS,
        headers={"Accept-Encoding": "identity"},
        # Some servers label a .gz file as an encoding, which would be undone.
        hooks={"response": lambda reply, **_: reply.raw.headers.discard("Content-Encoding")},
    )
    _remove_abandoned(path.parent)
    try:
        with atomic_path(path) as scratch:
            receive(url, scratch, None)
            if (found := pooch.file_hash(str(scratch), "md5")) != md5:
                raise OSError(f"what arrived has the MD5 checksum {found}, not {md5}")
    except OSError as error:
        raise InputError(
            f"Could not download {url}: {error}. Try again, or get the file another way and save it as {path}"
        ) from error


def _remove_abandoned(folder: Path) -> None:
    """Delete what killed downloads left, once it is too old to be in use."""
    for scratch in folder.glob(f"{SCRATCH_PREFIX}{'[0-9a-f]' * 12}*"):
        with suppress(OSError):  # another process may be tidying too
            if time.time() - scratch.stat().st_mtime > ABANDONED_SECONDS:
                scratch.unlink()
