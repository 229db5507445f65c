"""The part of Fashion-MNIST that comes with the package. Its credit and licence are beside it."""

from pathlib import Path

from fedglad.data.named.mnist import fashion_source
from fedglad.data.readers.arrays import read_arrays
from fedglad.data.source import Source

SAMPLE_NAME = "Fashion-MNIST (bundled sample)"
SAMPLE_PATH = Path(__file__).with_name("fashion-mnist-sample.npz")


def sample() -> Source:
    return fashion_source(SAMPLE_NAME, read_arrays(SAMPLE_PATH))
