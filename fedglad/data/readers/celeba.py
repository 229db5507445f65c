"""CelebA (Liu et al., 2015), as its authors, torchvision and Kaggle lay it out."""

import re
from collections.abc import Iterator
from itertools import compress
from pathlib import Path, PurePath

import numpy as np

from fedglad.config.data import DataSettings, SourceSettings
from fedglad.core.errors import InputError
from fedglad.data.columns import Columns
from fedglad.data.names import is_image
from fedglad.data.readers.image_files import ImageFiles
from fedglad.data.source import Part, Role, Source, some
from fedglad.data.tables import Table, image_keys, names_images, read_table
from fedglad.data.tree import Tree, open_tree
from fedglad.events import Listener, Notice

NAME = "CelebA"
IMAGES, ATTRIBUTES, PARTITION = "img_align_celeba", "list_attr_celeba", "list_eval_partition"
SIDE = 64
SPLIT_ENDS = (162_770, 182_637, 202_599)
"""The number of the last image in each published split."""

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
    return read_celeba(tree, listener)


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


def read_celeba(tree: Tree, listener: Listener) -> Source:
    store, files, listed, rows = _find_images(tree, str(_find_list(tree, ATTRIBUTES)))
    if not listed.headed:
        raise InputError(
            f"{listed.where} lacks the line of attributes' names, or has too few in it. Copy it again."
        )
    if listed.heading and listed.where.lower().endswith(".txt") and not names_images(listed.heading):
        raise InputError(
            f"{listed.where} has one name too many in its heading. Write _ for a blank within a name, and "
            "image_id for any name of the images' column."
        )
    if twice := [name for name, own in zip(files, rows, strict=True) if len(own) > 1]:
        raise InputError(f"{listed.where} lists {twice[0]} a second time. Keep one.")
    present = {own[0]: name for name, own in zip(files, rows, strict=True) if own}
    if missing := [name for row, name in enumerate(listed.files) if row not in present]:
        count = f"{len(missing):,} of the {len(listed.files):,} images"
        listener(Notice(f"Left out, as not in {store.path}: {count} in {listed.where}: {some(missing)}."))
    if unlisted := [name for name, own in zip(files, rows, strict=True) if not own]:
        listener(Notice(f"Not used, as not in {listed.where}: {some(unlisted)}."))

    order = sorted(present, key=lambda row: PurePath(present[row]).stem.lower())
    names, attributes = [present[row] for row in order], tuple(listed.columns)
    labels = Columns(listed.where, listed.columns, SourceSettings()).rows(attributes)[order]
    roles = _roles(tree, names, len(listed.files), listener)
    parts = [
        Part(role, ImageFiles(store, list(compress(names, roles == role))), attributes, labels[roles == role])
        for role in Role
        if (roles == role).any()
    ]
    return Source(NAME, parts, SIDE, flip=True)


def _find_list(tree: Tree, stem: str) -> str | None:
    """The one nearest the top, and the text before the CSV."""
    pattern = re.compile(rf"(?:^|/){stem}\.(txt|csv)$", re.IGNORECASE)
    found = filter(pattern.search, tree.stamps)
    return min(found, key=lambda name: (name.count("/"), name.lower().endswith(".csv")), default=None)


def _find_images(tree: Tree, name: str) -> tuple[Tree, list[str], Table, list[list[int]]]:
    """The fullest copy, since unpacking may have stopped halfway, and each image's rows in the list."""
    copies = ((store, list(filter(is_image, _aligned(store)))) for store in _stores(tree))
    store, files = max(copies, key=lambda copy: len(image_keys(copy[1])))
    if (listed := read_table(tree, name, image_keys(files))) is None:
        packed = any(IMAGES in name.lower() and not is_image(name) for name in tree.stamps)
        remedy = "Unpack the archive that holds them." if packed and not files else _LAYOUT
        raise InputError(f"Found none of the images that {tree.where(name)} lists. {remedy}")
    return store, files, listed, listed.rows_of(files)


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
        table = read_table(tree, name, image_keys(images))
        cells = (
            Columns(name, table.columns, SourceSettings()).values([*table.columns][-1])
            if table and table.columns
            else []
        )
        rows = table.rows_of(images) if table and cells else [[]] * len(images)
        roles = [_ROLES.get(cells[own[0]]) if own else None for own in rows]
        if absent := [image for image, role in zip(images, roles, strict=True) if role is None]:
            raise InputError(
                f"{tree.where(name)} gives no split for {some(absent, 3)}. Copy it again, or remove it."
            )
        return np.array(roles)
    numbers = [PurePath(image).stem for image in images]
    if listed == SPLIT_ENDS[-1] and all(re.fullmatch(r"\d{6}", number) for number in numbers):
        listener(
            Notice(f"{tree.path} has no {PARTITION}.txt. The images' numbers give the published splits.")
        )
        return np.searchsorted(SPLIT_ENDS[:-1], list(map(int, numbers)))
    listener(Notice(f"{tree.path} has no {PARTITION}.txt, so the splits are not the published ones."))
    return np.full(len(images), Role.TRAIN)
