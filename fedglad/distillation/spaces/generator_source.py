"""Which generator a run uses, where it is cut, how labels map to its classes, and what it has seen."""

from string import digits
from typing import Any

import torch
from torch import Tensor

import stylegan_xl
from fedglad.config.distill import DistillSettings
from fedglad.config.generators import generator_name
from fedglad.config.names import OBJECTIVES
from fedglad.core.download import DownloadBar
from fedglad.core.errors import InputError
from fedglad.core.seeds import Seed
from fedglad.data.dataset import Dataset
from fedglad.events import Listener, Notice
from stylegan_xl import Architecture, Generator
from stylegan_xl.catalogue import LAYOUTS, OFFICIAL_NAMES, takes_classes
from stylegan_xl.provenance import Provenance
from stylegan_xl.remodel import namesakes

PUBLISHED_CUTS = {"cifar10": 5, "imagenet128": 12}
SMALLEST_SPECIAL_GAN = 256


def choose_source(settings: DistillSettings, dataset: Dataset) -> str:
    """The generator's name or absolute path, as `--generator` would give it."""
    prior = settings.prior
    if prior.special_gan:
        return f"{prior.special_gan}{max(dataset.train.images.shape[2], SMALLEST_SPECIAL_GAN)}"
    if prior.rand_gan_con or prior.rand_gan_un:
        return "random:conditional" if prior.rand_gan_con else "random:unconditional"
    usual = (settings.privacy.epsilon is None and dataset.official_generator) or "compact"
    shared = OBJECTIVES.load(settings.fitting.objective).federated
    return generator_name(prior.generator or ("lean" if shared else usual))


def load_generator(
    source: str, dataset: Dataset, seed: Seed, listener: Listener, stand_in: bool
) -> Generator:
    """A fresh generator follows the data's size, channels and classes.

    A `stand_in` has a released generator's layout and random weights: enough to check settings and to time.
    """
    if stand_in:
        generator = stylegan_xl.create(source)
        generator.provenance = Provenance(official=source)
        return generator
    _, channels, side, _ = dataset.train.images.shape
    overrides: dict[str, Any] = {"resolution": side, "img_channels": channels}
    if takes_classes(source):
        overrides["classes"] = len(dataset.classes)
    return stylegan_xl.resolve(
        source, seed=seed.integer(), progress=DownloadBar(source, listener), **overrides
    )


def has_stand_in(source: str) -> bool:
    return source in OFFICIAL_NAMES and source in LAYOUTS


def choose_cut(layer: int | None, source: str, architecture: Architecture) -> int:
    """By default the published cut, or else one that two alias-free layers and the RGB layer follow."""
    last = len(architecture.layers) - 1
    if layer is None:
        return PUBLISHED_CUTS.get(source, max(last - 2, 0))
    if not -1 <= layer <= last:
        raise InputError(
            f"The generator {source} has no layer {layer}. "
            f"Choose a --layer from 0 to {last}, or -1 for w only."
        )
    return layer


def class_ids(generator: Generator, source: str, dataset: Dataset) -> Tensor | None:
    """The generator's class for each label: the one of the same name, or else the first that is left."""
    if generator.img_channels < dataset.train.images.shape[1]:
        raise InputError(
            f"The generator {source} is grey, and the data is in colour. Choose another --generator."
        )
    if generator.c_dim == 0:
        return None
    if dataset.generator_classes is not None and generator.c_dim == LAYOUTS["imagenet128"]["classes"]:
        return torch.tensor(dataset.generator_classes)
    if generator.c_dim < len(dataset.classes):
        raise InputError(
            f"The generator {source} has {generator.c_dim} classes, and the data has {len(dataset.classes)}. "
            "Choose a --generator with enough of them, or compact, which follows the data."
        )
    named = namesakes(generator, dataset.classes)
    left = iter(sorted(set(range(generator.c_dim)).difference(named)))
    return torch.tensor([next(left) if index is None else index for index in named])


def check_overlap(
    record: Provenance, dataset: Dataset, settings: DistillSettings, listener: Listener
) -> None:
    """A generator leaks the images that it has seen, whatever noise is added later.

    So a private run refuses overlap, and also a record that cannot rule it out. Others warn of it.
    """
    source, seen = settings.prior.generator, _seen(record, dataset, listener)
    if settings.privacy.epsilon is None:
        if seen:
            listener(
                Notice(
                    f"The generator {source} was trained on {seen}. The synthetic images may show them, "
                    "and accuracy is not that of a public prior."
                )
            )
    elif seen:
        raise InputError(
            f"--epsilon cannot give its guarantee: the generator {source} was trained on {seen}. "
            "Use one that was trained on other images, or --generator compact, which is random."
        )
    elif (record.unknown or record.official or record.sampled) and not settings.privacy.generator_is_public:
        raise InputError(
            f"--epsilon cannot give its guarantee if the generator {source} was trained on the clients' "
            "images, and its file does not list all that it has seen. Add --generator-is-public if it was "
            "not, or use --generator compact, which is random."
        )


def _seen(record: Provenance, dataset: Dataset, listener: Listener) -> str | None:
    if record.official and record.official.rstrip(digits) == dataset.official_family:
        return "the clients' images"
    if record.fingerprints and (count := record.count_seen(dataset.originals.fingerprints(listener))):
        return f"{'at least ' * record.sampled}{count:,} of the clients' {len(dataset.train):,} images"
    return None
