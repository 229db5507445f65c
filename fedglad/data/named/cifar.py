"""CIFAR-10 and CIFAR-100."""

from fedglad.config.data import DataSettings
from fedglad.data.named.published import Published
from fedglad.data.source import ArrayImages, Source
from fedglad.events import Listener

CIFAR10 = Published(
    "CIFAR10",
    classes=10,
    url="https://www.cs.toronto.edu/~kriz",
    checksums={"cifar-10-python.tar.gz": "md5:c58f30108f718f92721af3b95e74349a"},
    unpacked=("cifar-10-batches-py", "cifar-10-batches-bin"),
)
CIFAR100 = Published(
    "CIFAR100",
    classes=100,
    url="https://www.cs.toronto.edu/~kriz",
    checksums={"cifar-100-python.tar.gz": "md5:eb9058c3a382ffc7106e4002c42a8d85"},
    unpacked=("cifar-100-python", "cifar-100-binary"),
)

MEAN = (0.4914, 0.4822, 0.4465)
STD = (0.2023, 0.1994, 0.2010)


def cifar10(settings: DataSettings, listener: Listener) -> Source:
    return _source(CIFAR10, settings, listener, official_generator="cifar10")


def cifar100(settings: DataSettings, listener: Listener) -> Source:
    return _source(CIFAR100, settings, listener, official_generator=None)


def _source(
    published: Published, settings: DataSettings, listener: Listener, official_generator: str | None
) -> Source:
    parts = published.read(settings, listener)
    # Copies as image files are often JPEG, and their results do not compare with published ones.
    name = published.name if isinstance(parts[0].images, ArrayImages) else f"{published.name} (image files)"
    return Source(name, parts, 32, MEAN, STD, flip=True, official_generator=official_generator)
