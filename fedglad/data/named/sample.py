"""The part of Fashion-MNIST that comes with the package. Its credit and licence are beside it."""

from importlib import resources

import numpy as np

from fedglad.data.named.mnist import fashion_source
from fedglad.data.source import ArrayImages, Part, Role, Source

FILE = "fashion-mnist-sample.npz"
KEYS = {Role.TRAIN: "train", Role.VALIDATION: "val", Role.TEST: "test"}


def sample() -> Source:
    with resources.files(__package__).joinpath(FILE).open("rb") as file, np.load(file) as arrays:
        parts = [
            Part(role, ArrayImages(f"x_{key}", arrays[f"x_{key}"][..., None]), (), arrays[f"y_{key}"])
            for role, key in KEYS.items()
        ]
    return fashion_source("Fashion-MNIST (bundled sample)", parts)
