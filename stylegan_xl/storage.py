"""Where cached files live, and how any file is written."""

import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

_SCRATCH_PREFIX = ".partial-"
_ABANDONED_AFTER_SECONDS = 24 * 3600


def cache_folder(purpose: str) -> Path:
    """The cache's folder for `purpose`, under $FEDGLAD_CACHE or the user's cache. It may not exist yet."""
    root = os.environ.get("FEDGLAD_CACHE") or platformdirs.user_cache_dir("fedglad")
    return Path(root).expanduser() / purpose


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a scratch path, with the same suffix, that replaces `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f"{_SCRATCH_PREFIX}{secrets.token_hex(6)}{path.suffix}")
    try:
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def remove_abandoned(folder: Path) -> None:
    """Delete the scratch files that killed processes left in `folder`, once they are too old to be in use."""
    for scratch in folder.glob(f"{_SCRATCH_PREFIX}{'[0-9a-f]' * 12}*"):
        with suppress(OSError):  # another process may be tidying too
            if time.time() - scratch.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                scratch.unlink()
