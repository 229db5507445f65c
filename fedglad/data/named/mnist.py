"""MNIST and Fashion-MNIST."""

from dataclasses import replace

from fedglad.config.data import DataSettings
from fedglad.data.named.published import Published
from fedglad.data.source import Part, Source
from fedglad.events import Listener

MNIST = Published(
    "MNIST",
    classes=10,
    url="https://ossci-datasets.s3.amazonaws.com/mnist",
    checksums={
        "train-images-idx3-ubyte.gz": "md5:f68b3c2dcbeaaa9fbdd348bbdeb94873",
        "train-labels-idx1-ubyte.gz": "md5:d53e105ee54ea40749a09fcbcd1e9432",
        "t10k-images-idx3-ubyte.gz": "md5:9fb629c4189551a2d022fa330f9573f3",
        "t10k-labels-idx1-ubyte.gz": "md5:ec29112dd5afa0611ce80d1b7f02629c",
    },
    folder="MNIST/raw",
)
FASHION_MNIST = Published(
    "FashionMNIST",
    classes=10,
    url="http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
    checksums={
        "train-images-idx3-ubyte.gz": "md5:8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        "train-labels-idx1-ubyte.gz": "md5:25c81989df183df01b3e8a0aad5dffbe",
        "t10k-images-idx3-ubyte.gz": "md5:bef4ecab320f06d8554ea6380940ec79",
        "t10k-labels-idx1-ubyte.gz": "md5:bb300cfdad3c16e7a12a480ee83cd310",
    },
    folder="FashionMNIST/raw",
)

CLOTHES = {
    "0": "T-shirt/top",
    "1": "Trouser",
    "2": "Pullover",
    "3": "Dress",
    "4": "Coat",
    "5": "Sandal",
    "6": "Shirt",
    "7": "Sneaker",
    "8": "Bag",
    "9": "Ankle boot",
}


def mnist(settings: DataSettings, listener: Listener) -> Source:
    return Source(MNIST.name, MNIST.read(settings, listener), side=32, mean=(0.1307,), std=(0.3081,))


def fashion_mnist(settings: DataSettings, listener: Listener) -> Source:
    return fashion_source(FASHION_MNIST.name, FASHION_MNIST.read(settings, listener))


def fashion_source(name: str, parts: list[Part]) -> Source:
    parts = [replace(part, classes=tuple(CLOTHES.get(key, key) for key in part.classes)) for part in parts]
    return Source(name, parts, side=32, mean=(0.2861,), std=(0.3530,), flip=True)
