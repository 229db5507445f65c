"""What --generator can name. stylegan_xl builds and fetches them."""

import hashlib
from pathlib import Path

from fedglad.core.files import as_path

UNTRAINED = ("lean", "compact", "random_conditional", "random_unconditional")
RELEASED = (
    "cifar10",
    *(f"imagenet{side}" for side in (16, 32, 64, 128, 256, 512, 1024)),
    *(f"{subject}{side}" for subject in ("ffhq", "pokemon") for side in (256, 512, 1024)),
)


def is_untrained(source: str) -> bool:
    """Whether it is built from the seed, so that no file is read or fetched."""
    return source.lower() in UNTRAINED or source.lower().startswith("random:")


def generator_name(source: str) -> str:
    """As a run records it: a name in lower case, or a file's whole path."""
    named = is_untrained(source) or source.lower() in RELEASED
    return source.lower() if named else str(as_path(source).absolute())


def generator_digest(source: str | None) -> str:
    """That of its file, or else its name."""
    if source is None or not (Path(source).is_absolute() and Path(source).is_file()):
        return source or ""
    with Path(source).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
