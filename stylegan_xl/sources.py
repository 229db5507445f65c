"""From what a user calls a generator to the generator itself."""

import os
from pathlib import Path
from typing import Any

from fedglad_kernels.storage import as_path, atomic_path, cache_folder
from stylegan_xl.catalogue import OFFICIAL_NAMES, fresh_layout
from stylegan_xl.errors import CheckpointError, DownloadError
from stylegan_xl.files import read
from stylegan_xl.fresh import create
from stylegan_xl.generator import Generator
from stylegan_xl.provenance import Provenance

Source = str | os.PathLike[str]

OFFICIAL_URL = "https://s3.eu-central-1.amazonaws.com/avg-projects/stylegan_xl/models"
MIRROR_VARIABLE = "STYLEGAN_XL_MIRROR"
TIMEOUT_SECONDS = 30.0


def load(source: Source, *, progress: Any = False) -> Generator:
    """Read an official .pkl or our .safetensors file. Nothing in a file is executed.

    A string that is an official name, such as "cifar10", is downloaded into the cache once.
    `progress` shows that: True for a bar on the terminal, or a tqdm bar of your own.
    """
    if isinstance(source, str) and source.lower() in OFFICIAL_NAMES:
        return _load_official(source.lower(), progress)
    path = as_path(source)
    if (inside := path / "generator.safetensors").is_file():
        raise CheckpointError(f"{path} is a folder. Give the generator in it: {inside}")
    if not path.is_file():
        raise CheckpointError(
            f"{path} is {'a folder' if path.is_dir() else 'not a file'}. "
            f"Give a .pkl or .safetensors generator, or an official name: {', '.join(OFFICIAL_NAMES)}."
        )
    return read(path)


def resolve(source: Source, *, seed: int = 0, progress: Any = False, **overrides: Any) -> Generator:
    """`create` for "lean", "compact" and "random:LAYOUT", and `load` for anything else.

    `seed` and `overrides` shape fresh generators only: a trained one is returned as it is.
    """
    layout = fresh_layout(source)
    return load(source, progress=progress) if layout is None else create(layout, seed=seed, **overrides)


def _load_official(name: str, progress: Any) -> Generator:
    path = cache_folder("generators") / f"{name}.pkl"
    try:
        generator = read(path) if path.is_file() else _download(path, progress)
    except CheckpointError as error:
        raise CheckpointError(f"{error} Delete it to download it again.") from error
    generator.provenance = Provenance(official=name)
    return generator


def _download(path: Path, progress: Any) -> Generator:
    """No checksums are known, so a download proves itself by loading."""
    import pooch  # slow to import, and seldom needed

    url = f"{(os.environ.get(MIRROR_VARIABLE) or OFFICIAL_URL).rstrip('/')}/{path.name}"
    try:
        with atomic_path(path) as scratch:
            pooch.HTTPDownloader(progress, chunk_size=1 << 18, timeout=TIMEOUT_SECONDS)(url, scratch, None)
            return read(scratch)
    except (OSError, CheckpointError) as error:
        raise DownloadError(
            f"Could not download {url}: {str(error).rstrip('.')}. "
            f"Try again, or get the file another way and save it as {path}"
        ) from error
