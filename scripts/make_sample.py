"""Make the bundled sample from Fashion-MNIST's IDX files, which Debian's dataset-fashion-mnist installs.

The sample takes the first images of each class, so it involves no random choice.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

from fedglad.core.files import atomic_path
from fedglad.data.named.sample import SAMPLE_PATH
from fedglad.data.readers.idx import read_idx
from fedglad.data.source import Part
from fedglad.data.tree import open_tree

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
FORMAT = 1
SAMPLED_TRAIN, SAMPLED_TEST = 1300, 200
"""Of each class. The last hundred training images serve for validation."""


def make_sample(folder: Path) -> dict[str, Any]:
    train, test = read_idx(open_tree(folder))
    return {
        "format": FORMAT,
        **take(train, slice(0, 1200), "train"),
        **take(train, slice(1200, SAMPLED_TRAIN), "val"),
        **take(test, slice(0, SAMPLED_TEST), "test"),
    }


def take(part: Part, of_each_class: slice, split: str) -> dict[str, np.ndarray]:
    members = [np.flatnonzero(part.labels == label)[of_each_class] for label in range(len(part.classes))]
    chosen = np.sort(np.concatenate(members))
    return {
        f"x_{split}": np.stack([part.images.read(index)[..., 0] for index in chosen]),
        f"y_{split}": part.labels[chosen].astype(np.uint8),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=DEBIAN_FOLDER, help="the four IDX files")
    with atomic_path(SAMPLE_PATH) as scratch:
        np.savez_compressed(scratch, **make_sample(parser.parse_args().folder))
    print(f"Wrote {SAMPLE_PATH} ({SAMPLE_PATH.stat().st_size / 1e6:.1f} MB)")
