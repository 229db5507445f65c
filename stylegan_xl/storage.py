"""Where cached files live, and how any file is written."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs


def cache_folder(purpose: str) -> Path:
    """The cache's folder for `purpose`, under $FEDGLAD_CACHE or the user's cache. It may not exist yet."""
    root = os.environ.get("FEDGLAD_CACHE") or platformdirs.user_cache_dir("fedglad")
    return Path(root).expanduser() / purpose


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a scratch path, with the same suffix, that replaces `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".partial-{secrets.token_hex(6)}{path.suffix}")
    try:
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
