"""CelebA (Liu et al., 2015), as its authors, torchvision and Kaggle lay it out."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fedglad.config.data import DataSettings
from fedglad.data.readers.folders import ImageFiles, is_image
from fedglad.data.readers.image_lists import ImageList, key, read_list
from fedglad.data.source import Part, Role, Source, some
from fedglad.data.tree import Tree, open_tree
from fedglad.errors import InputError
from fedglad.events import Listener, Notice

NAME = "CelebA"
IMAGES, ATTRIBUTES, PARTITION = "img_align_celeba", "list_attr_celeba", "list_eval_partition"
SIDE = 64
SPLIT_ENDS = (162_770, 182_637, 202_599)
"""The number of the last image in each published split."""

_FLAGS = {"1": 1, "-1": 0, "0": 0}
_ROLES = {str(int(role)): int(role) for role in Role}
_LAYOUT = f"Give --data-path the folder that holds {IMAGES} (a folder or a zip) and {ATTRIBUTES}.txt or .csv."


def celeba(settings: DataSettings, listener: Listener) -> Source:
    if settings.data_path is None:
        raise InputError(f"{NAME} cannot be downloaded: its licence must be accepted first. {_LAYOUT}")
    path = root_of(settings.data_path)
    inner = [entry for entry in path.glob("*") if entry.name.lower() == "celeba"] if path.is_dir() else []
    # In a torchvision root, the other datasets are never listed.
    tree = open_tree(inner[0] if inner and _has_attributes(inner[0]) else path)
    if not is_celeba(tree):
        raise InputError(f"{settings.data_path} has no {ATTRIBUTES}.txt. {_LAYOUT}")
    return celeba_source(tree, listener)


def celeba_source(tree: Tree, listener: Listener) -> Source:
    return Source(NAME, read_celeba(tree, listener), SIDE, flip=True)


def is_celeba(tree: Tree) -> bool:
    return _find_list(tree, ATTRIBUTES) is not None


def root_of(path: Path) -> Path:
    """The dataset's folder, if `path` is its images or its list. Any other path stays as it is."""
    if not (path.name.lower().startswith((IMAGES, ATTRIBUTES)) and path.exists()) or _has_attributes(path):
        return path
    return next(filter(_has_attributes, path.parents[: 1 + _is_inner(path)][::-1]), None) or path


def _is_inner(path: Path) -> bool:
    return path.parent.name.lower() in (IMAGES, "img", "anno")


def _has_attributes(folder: Path) -> bool:
    places = (folder, folder / "Anno")
    return any((place / f"{ATTRIBUTES}.{suffix}").is_file() for place in places for suffix in ("txt", "csv"))


def read_celeba(tree: Tree, listener: Listener) -> list[Part]:
    attributes = read_list(tree, str(_find_list(tree, ATTRIBUTES)), _FLAGS, listener)
    if not attributes.columns:
        raise InputError(f"{attributes.where} lacks the line of attributes' names. Copy it again.")
    if len(set(names := attributes.columns)) < len(names):
        raise InputError(f"{attributes.where} names {max(names, key=names.count)} twice. Rename one.")
    store, files = _find_images(tree, attributes)
    if missing := [image for image in attributes.places if image not in files]:
        count = f"{len(missing):,} of the {len(attributes.places):,} images"
        listener(Notice(f"Left out, as not in {store.path}: {count} in {attributes.where}: {some(missing)}."))
    if unlisted := [name for image, name in files.items() if image not in attributes.places]:
        listener(Notice(f"Not used, as not in {attributes.where}: {some(unlisted)}."))

    present = sorted(files.keys() & attributes.places.keys())
    roles, parts = _roles(tree, present, len(attributes.places), listener), []
    for role in Role:
        if chosen := [present[place] for place in np.flatnonzero(roles == role)]:
            labels = attributes.rows[[attributes.places[image] for image in chosen]]
            parts.append(
                Part(role, ImageFiles(store, [files[x] for x in chosen]), attributes.columns, labels)
            )
    return parts


def _find_list(tree: Tree, stem: str) -> str | None:
    """The one nearest the top, and the text before the CSV."""
    pattern = re.compile(rf"(?:^|/){stem}\.(txt|csv)$", re.IGNORECASE)
    found = filter(pattern.search, tree.stamps)
    return min(found, key=lambda name: (name.count("/"), name.lower().endswith(".csv")), default=None)


def _find_images(tree: Tree, listed: ImageList) -> tuple[Tree, dict[str, str]]:
    """The copy that has most of those listed, since unpacking may have stopped halfway."""
    best, most = (tree, dict[str, str]()), 0
    for store in _stores(tree):
        # Backwards, so that the first of several formats is kept.
        files = {key(name): name for name in reversed(_aligned(store)) if is_image(name)}
        if (count := len(files.keys() & listed.places.keys())) > most:
            best, most = (store, files), count
        if most == len(listed.places):
            break
    if not best[1]:
        packed = any(IMAGES in name.lower() and not is_image(name) for name in tree.stamps)
        remedy = "Unpack the archive that holds them." if packed else _LAYOUT
        raise InputError(f"Found none of the images that {listed.where} lists. {remedy}")
    return best


def _stores(tree: Tree) -> Iterator[Tree]:
    yield tree
    for name in tree.stamps:
        if name.lower().endswith(".zip") and IMAGES in name.lower() and Path(tree.where(name)).is_file():
            yield open_tree(Path(tree.where(name)))


def _aligned(tree: Tree) -> list[str]:
    """The aligned images or their archives, for the unaligned ones have the same names. Or else all files."""
    return [name for name in tree.stamps if IMAGES in name.lower()] or list(tree.stamps)


def _roles(tree: Tree, images: list[str], listed: int, listener: Listener) -> np.ndarray:
    if name := _find_list(tree, PARTITION):
        partition = read_list(tree, name, _ROLES, listener)
        if absent := [image for image in images if image not in partition.places]:
            raise InputError(
                f"{partition.where} gives no split for {some(absent, 3)}. Copy it again, or remove it."
            )
        return partition.rows[[partition.places[image] for image in images], 0]
    if listed == SPLIT_ENDS[-1] and all(re.fullmatch(r"\d{6}", image) for image in images):
        listener(
            Notice(f"{tree.path} has no {PARTITION}.txt. The images' numbers give the published splits.")
        )
        return np.searchsorted(SPLIT_ENDS[:-1], list(map(int, images)))
    listener(Notice(f"{tree.path} has no {PARTITION}.txt, so the splits are not the published ones."))
    return np.full(len(images), Role.TRAIN)
