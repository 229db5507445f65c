"""MNIST and Fashion-MNIST."""

from torchvision import datasets

from fedglad.config.data import DataSettings
from fedglad.data.named.published import Published
from fedglad.data.named.sample import fashion_source
from fedglad.data.source import Source
from fedglad.events import Listener


def _published(original: type[datasets.MNIST]) -> Published:
    name, checksums = original.__name__, dict(original.resources)
    url = max(original.mirrors, key=lambda mirror: mirror.startswith("https")).rstrip("/")
    return Published(name, len(original.classes), url, checksums, folder=f"{name}/raw")


MNIST, FASHION_MNIST = _published(datasets.MNIST), _published(datasets.FashionMNIST)


def mnist(settings: DataSettings, listener: Listener) -> Source:
    return Source(MNIST.name, MNIST.read(settings, listener), side=32, mean=(0.1307,), std=(0.3081,))


def fashion_mnist(settings: DataSettings, listener: Listener) -> Source:
    return fashion_source(FASHION_MNIST.name, FASHION_MNIST.read(settings, listener))
