"""The cropped digits of Street View House Numbers (Netzer et al., 2011), in MATLAB files."""

from pathlib import Path

import numpy as np
from scipy.io import loadmat
from torchvision import datasets

from fedglad.config.data import DataSettings
from fedglad.core.errors import InputError
from fedglad.data.named.published import Published
from fedglad.data.readers.values import array_part
from fedglad.data.source import Part, Role, Source
from fedglad.events import Listener

_FILES = [datasets.SVHN.split_list[split] for split in ("train", "test")]
SVHN = Published(
    "SVHN",
    classes=10,
    url=_FILES[0][0].rpartition("/")[0],
    checksums={name: digest for _, name, digest in _FILES},
)


def svhn(settings: DataSettings, listener: Listener) -> Source:
    if settings.data_path and settings.data_path.is_file():
        raise InputError(f"SVHN is two files, {' and '.join(SVHN.checksums)}. Give --data-path their folder.")
    folder = SVHN.locate(settings, listener)
    parts = [
        _read(folder / name, role) for name, role in zip(SVHN.checksums, (Role.TRAIN, Role.TEST), strict=True)
    ]
    return Source(SVHN.name, parts, side=32, mean=(0.4377, 0.4438, 0.4728), std=(0.1980, 0.2010, 0.1970))


def _read(path: Path, role: Role) -> Part:
    try:
        content = loadmat(path, variable_names=("X", "y"))
        images, labels = content["X"].transpose(3, 0, 1, 2), content["y"].ravel()
        valid = bool(np.isin(labels, range(11)).all())
    except MemoryError:
        raise
    except Exception:  # a damaged file fails in many ways
        valid = False
    if not valid:
        raise InputError(f"{path} is missing or damaged, or lacks X and y. Get it again.")
    return array_part(role, images, labels % 10, None, str(path))  # zero is stored as 10
