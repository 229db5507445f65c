"""From what a user calls a generator to the generator itself."""

import os
from pathlib import Path
from typing import Any

from stylegan_xl.catalogue import OFFICIAL_NAMES, fresh_layout
from stylegan_xl.download import OnProgress, fetch
from stylegan_xl.errors import CheckpointError
from stylegan_xl.files import read
from stylegan_xl.fresh import create
from stylegan_xl.generator import Generator
from stylegan_xl.provenance import Provenance
from stylegan_xl.storage import cache_folder

Source = str | os.PathLike[str]

OFFICIAL_URL = "https://s3.eu-central-1.amazonaws.com/avg-projects/stylegan_xl/models"
MIRROR_VARIABLE = "STYLEGAN_XL_MIRROR"


def load(source: Source, *, progress: OnProgress | None = None) -> Generator:
    """Read an official .pkl or our .safetensors file. Nothing in a file is executed.

    A string that is an official name, such as "cifar10", is downloaded into the cache once, while
    `progress` is given the bytes done and the total.
    """
    if isinstance(source, str) and source.lower() in OFFICIAL_NAMES:
        return _load_official(source.lower(), progress)
    path = Path(source).expanduser()
    if (inside := path / "generator.safetensors").is_file():
        raise CheckpointError(f"{path} is a folder. Give the generator in it: {inside}")
    if not path.is_file():
        raise CheckpointError(
            f"{path} is {'a folder' if path.is_dir() else 'not a file'}. "
            f"Give a .pkl or .safetensors generator, or an official name: {', '.join(OFFICIAL_NAMES)}."
        )
    return read(path)


def resolve(
    source: Source, *, seed: int = 0, progress: OnProgress | None = None, **overrides: Any
) -> Generator:
    """`create` for "lean", "compact" and "random:LAYOUT", and `load` for anything else.

    `seed` and `overrides` shape fresh generators only: a trained one is returned as it is.
    """
    layout = fresh_layout(source)
    return load(source, progress=progress) if layout is None else create(layout, seed=seed, **overrides)


def _load_official(name: str, progress: OnProgress | None) -> Generator:
    url = f"{(os.environ.get(MIRROR_VARIABLE) or OFFICIAL_URL).rstrip('/')}/{name}.pkl"
    path = cache_folder("generators") / f"{name}.pkl"
    # No checksums are known, so a download proves itself by loading.
    downloaded: list[Generator] = []
    fetch(url, path, progress=progress, validate=lambda scratch: downloaded.append(read(scratch)))
    try:
        generator = downloaded[0] if downloaded else read(path)
    except CheckpointError as error:
        raise CheckpointError(f"{error} Delete it to download it again.") from error
    generator.provenance = Provenance(official=name)
    return generator
