"""CIFAR-10 and CIFAR-100."""

from torchvision import datasets

from fedglad.config.data import DataSettings
from fedglad.data.named.published import Published
from fedglad.data.source import ArrayImages, Source
from fedglad.events import Listener


def _published(original: type[datasets.CIFAR10], classes: int, binary: str) -> Published:
    url, checksums = original.url.rpartition("/")[0], {original.filename: original.tgz_md5}
    return Published(original.__name__, classes, url, checksums, unpacked=(original.base_folder, binary))


CIFAR10 = _published(datasets.CIFAR10, 10, "cifar-10-batches-bin")
CIFAR100 = _published(datasets.CIFAR100, 100, "cifar-100-binary")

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
