"""Image files in a folder for each class, with or without a folder for each split above those."""

import hashlib
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from fedglad.data.readers.image_files import MAX_FILE_BYTES, SUFFIXES, decode_image
from fedglad.data.source import ROLE_NAMES, Part, Role, UnreadableImage, some
from fedglad.data.tree import READ_ERRORS, Tree
from fedglad.errors import InputError
from fedglad.events import Listener, Notice

LAYOUT = "Put the images in one folder for each class, such as cats/1.png or train/cats/1.png."

Steps = dict[str, list[str]]
"""For each image, the folders that lead to it."""


@dataclass(frozen=True, eq=False)
class ImageFiles:
    tree: Tree
    names: list[str]

    def name(self, index: int) -> str:
        return self.tree.where(self.names[index])

    def read(self, index: int) -> np.ndarray:
        try:
            content = self.tree.read(self.names[index], MAX_FILE_BYTES)
        except READ_ERRORS as error:
            raise UnreadableImage(getattr(error, "strerror", None) or str(error)) from None
        return decode_image(content)

    def fingerprint(self) -> str:
        return f"{self.tree.fingerprint} {hashlib.sha256(ascii(self.names).encode()).hexdigest()}"


def is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def read_folders(tree: Tree, listener: Listener, known_classes: Collection[str] = ()) -> list[Part]:
    """`known_classes` tells a site's only class from a folder that merely wraps the data."""
    steps = _unwrap({name: name.split("/")[:-1] for name in tree.stamps if is_image(name)}, known_classes)
    has_splits = _has_splits(tree, steps)
    classes_by_role: dict[Role, dict[str, str]] = defaultdict(dict)
    for name, folders in steps.items():
        if not has_splits and folders:
            classes_by_role[Role.TRAIN][name] = folders[0]
        elif len(folders) > 1 and folders[0].lower() in ROLE_NAMES:
            classes_by_role[ROLE_NAMES[folders[0].lower()]][name] = folders[1]
    if not classes_by_role:
        return _unlabelled(tree, steps)
    used = set().union(*classes_by_role.values())
    if unused := [name for name in tree.stamps if name not in used]:
        listener(Notice(f"Not used, as not images in a class folder of {tree.path}: {some(unused)}."))
    return [
        Part.of_names(role, ImageFiles(tree, list(classes)), list(classes.values()))
        for role, classes in sorted(classes_by_role.items())
    ]


def _unlabelled(tree: Tree, steps: Steps) -> list[Part]:
    """Loose images, at the top or in a folder for each split."""
    names: dict[Role, list[str]] = defaultdict(list)
    for name, folders in steps.items():
        names[ROLE_NAMES.get(folders[0].lower(), Role.TRAIN) if folders else Role.TRAIN].append(name)
    refusal = f"The images in {tree.path} are not in class folders. {LAYOUT}"
    return [
        Part.without_labels(role, ImageFiles(tree, x), len(x), refusal) for role, x in sorted(names.items())
    ]


def _unwrap(steps: Steps, known_classes: Collection[str]) -> Steps:
    """Skip the single folders that archives put around their content."""
    while len(tops := {folders[0] for folders in steps.values() if folders}) == 1:
        (top,) = tops
        if top.lower() in ROLE_NAMES or top in known_classes or max(map(len, steps.values())) < 2:
            break
        steps = {name: folders[1:] for name, folders in steps.items()}
    return steps


def _has_splits(tree: Tree, steps: Steps) -> bool:
    """Whether the top folders are splits. One called train may be a class: CIFAR-100 has it."""
    tops = {folders[0] for folders in steps.values() if folders}
    named = {top for top in tops if top.lower() in ROLE_NAMES}
    nested = any(len(folders) > 1 and folders[0] in named for folders in steps.values())
    if named == tops and (nested or len(named) > 1):
        return True
    if nested and len(named) == 1:
        raise InputError(
            f"In {tree.path}, {min(named)} looks like a split, but {some(sorted(tops - named), 3)} "
            "beside it does not. Call splits train, val and test, or give the folder that holds the classes."
        )
    return nested
