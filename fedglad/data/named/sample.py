"""The part of Fashion-MNIST that comes with the package. Its credit and licence are beside it."""

from dataclasses import replace
from pathlib import Path

from fedglad.data.readers.arrays import read_arrays
from fedglad.data.source import Part, Source

SAMPLE_NAME = "Fashion-MNIST (bundled sample)"
SAMPLE_PATH = Path(__file__).with_name("fashion-mnist-sample.npz")


def sample() -> Source:
    return fashion_source(SAMPLE_NAME, read_arrays(SAMPLE_PATH))


def fashion_source(name: str, parts: list[Part]) -> Source:
    from torchvision.datasets import FashionMNIST  # slow to import

    names = {str(label): clothes for label, clothes in enumerate(FashionMNIST.classes)}
    parts = [replace(part, classes=tuple(names.get(key, key) for key in part.classes)) for part in parts]
    return Source(name, parts, side=32, mean=(0.2861,), std=(0.3530,), flip=True)
