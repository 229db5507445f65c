"""Where the cache is, and how a file is written whole. Both other packages share these."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

SCRATCH_PREFIX = ".partial-"


def as_path(path: str | os.PathLike[str]) -> Path:
    """With ~ as the home folder. `Path.expanduser` would raise on a name such as ~old, which is no user's."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def cache_folder(purpose: str) -> Path:
    """The cache's folder for `purpose`, under $FEDGLAD_CACHE or the user's cache. It may not exist yet."""
    root = os.environ.get("FEDGLAD_CACHE") or platformdirs.user_cache_dir("fedglad")
    return as_path(root) / purpose


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a scratch path, with the same suffix, that replaces `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f"{SCRATCH_PREFIX}{secrets.token_hex(6)}{path.suffix}")
    try:
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
