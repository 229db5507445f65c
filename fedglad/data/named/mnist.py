"""MNIST and Fashion-MNIST."""

from dataclasses import replace

from fedglad.data.source import Part, Source

CLOTHES = (
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)


def fashion_source(name: str, parts: list[Part]) -> Source:
    parts = [replace(part, classes=CLOTHES) for part in parts]
    return Source(name, parts, side=32, mean=(0.2861,), std=(0.3530,), flip=True)
