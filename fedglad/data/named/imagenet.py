"""Ten-class subsets of ImageNet, and Imagenette, the one that can be downloaded."""

import csv
import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedglad.config.data import LEGACY, DataSettings, SourceSettings
from fedglad.config.datasets import IMAGENET_SUBSETS
from fedglad.core.errors import InputError
from fedglad.data.layout.images import read_images
from fedglad.data.named.published import Published
from fedglad.data.names import is_image
from fedglad.data.source import Role, Source, some
from fedglad.data.tree import open_tree
from fedglad.events import Listener

IMAGENETTE_320 = Published(
    "Imagenette",
    classes=10,
    url="https://s3.amazonaws.com/fast-ai-imageclas",
    checksums={"imagenette2-320.tgz": "3df6f0d01a2c9592104656642f5e78a3"},
    unpacked=("imagenette2-320", "imagenette2"),
)
IMAGENETTE_FULL = replace(
    IMAGENETTE_320,
    checksums={"imagenette2.tgz": "fe2fc210e6bb7c5664d602c3cd71e612"},
    unpacked=("imagenette2",),
)

DEFAULT_SIDE = 128
MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)

_SYNSET = re.compile(r"n\d{8}")


def imagenette(settings: DataSettings, listener: Listener) -> Source:
    published = IMAGENETTE_FULL if (settings.res or DEFAULT_SIDE) > 320 else IMAGENETTE_320
    path = published.locate(settings, listener)
    return _read(path, published.name, IMAGENET_SUBSETS["imagenet-imagenette"], settings, listener)


def subset(settings: DataSettings, listener: Listener) -> Source:
    name = str(settings.dataset)
    if settings.data_path is None:
        raise InputError(
            f"{name} cannot be downloaded. Give --data-path, the ImageNet folder that holds train and val, "
            "or use --dataset Imagenette, which can."
        )
    return _read(settings.data_path, name, IMAGENET_SUBSETS[name], settings, listener)


def _read(path: Path, name: str, ids: tuple[int, ...], settings: DataSettings, listener: Listener) -> Source:
    names = _class_names(ids)
    # The other 990 folders of a full tree are never listed.
    tree = open_tree(path, lambda entry: entry in names or not _SYNSET.fullmatch(entry))
    by_folders = SourceSettings(layout=LEGACY)  # whatever tables and subfolders there are
    parts = read_images(tree, by_folders, listener).parts if any(map(is_image, tree.stamps)) else []
    found = [part for part in parts if not part.unlabelled]
    present = {synset for part in found if part.role == Role.TRAIN for synset in part.classes}
    if missing := [f"{synset} ({names[synset]})" for synset in names if synset not in present]:
        raise InputError(
            f"{path} has no training images of {some(missing)}, which {name} needs. "
            "Give the folder that holds train/SYNSET and val/SYNSET."
        )
    if foreign := sorted({folder for part in found for folder in part.classes} - names.keys()):
        raise InputError(f"{path} has folders that are not synsets: {some(foreign)}. Move them away.")
    places = {synset: place for place, synset in enumerate(names)}
    parts = [
        replace(
            part,
            role=Role.TRAIN if part.role == Role.TRAIN else Role.TEST,  # published results test on val
            classes=tuple(names.values()),
            labels=np.array([places[synset] for synset in part.classes])[part.labels],
        )
        for part in found
    ]
    side = settings.res or DEFAULT_SIDE
    return Source(
        name, parts, side, MEAN, STD, flip=True, official_generator=f"imagenet{side}", generator_classes=ids
    )


def _class_names(ids: tuple[int, ...]) -> dict[str, str]:
    """From synset to name, in label order."""
    with Path(__file__).with_name("imagenet-classes.csv").open(encoding="utf-8", newline="") as file:
        rows = {int(row["id"]): row for row in csv.DictReader(file)}
    return {rows[number]["synset"]: rows[number]["name"] for number in ids}
