"""What each level of folders stands for: sites, splits, classes or nothing."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from posixpath import basename

from fedglad.config.data import LEGACY
from fedglad.core.errors import InputError
from fedglad.data import names
from fedglad.data.source import ROLE_NAMES, Role, some

_EVERYDAY = {"train", "valid"}
"""Splits' names that are also classes': CIFAR-100 has trains."""
_BESIDE_TRAINING = {
    "extra",
    "final",
    "gallery",
    "inference",
    "pred",
    "predict",
    "private",
    "public",
    "query",
    "unseen",
}
_NEGATIONS = {"no", "not", "non", "without"}


@dataclass(frozen=True)
class Place:
    """What an image's folders say of it."""

    site: str | None = None
    role: Role | None = None
    label: str | None = None
    levels: tuple[str, ...] = ()
    """The meaning of each folder, in the words of --layout."""


@dataclass
class _Folder:
    path: str = ""
    files: list[str] = field(default_factory=list)
    folders: dict[str, "_Folder"] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return basename(self.path)

    def walk(self) -> Iterator["_Folder"]:
        yield self
        for folder in self.folders.values():
            yield from folder.walk()

    def image_ids(self) -> set[str]:
        return {names.image_id(file)[0] for folder in self.walk() for file in folder.files}


def place_images(
    where: Path, images: list[str], layout: str | None, known: Collection[str] = (), classless: bool = False
) -> dict[str, Place]:
    """The place of each image that is an example, in order. Others, such as masks, are left out.

    `known` classes tell a site's only class from a folder that merely wraps the data. If `classless`, a
    table has the labels.
    """
    root = _nest(images)
    if layout == LEGACY:
        places = dict(_legacy_places(root, known))
    else:
        pattern = tuple(layout.split("/")) if layout else ()
        places = dict(
            _FolderReader(where, pattern, {*known, *_branches(root)}, classless).visit(root, Place())
        )
    return {image: places[image] for image in images if image in places}


def branching_names(images: Iterable[str]) -> set[str]:
    """The names of folders that have siblings, and so do not merely wrap the data."""
    return _branches(_nest(images))


def _branches(root: _Folder) -> set[str]:
    found = {name for folder in root.walk() if len(folder.folders) > 1 for name in folder.folders}
    return {name for name in found if not names.are_pieces([name])}


def _nest(images: Iterable[str]) -> _Folder:
    root = _Folder()
    for image in images:
        folder = root
        for step in image.split("/")[:-1]:
            if step not in folder.folders:
                folder.folders[step] = _Folder(f"{folder.path}/{step}")
            folder = folder.folders[step]
        folder.files.append(image)
    return root


@dataclass(frozen=True)
class _FolderReader:
    where: Path
    pattern: tuple[str, ...]
    known: Collection[str]
    classless: bool

    def visit(self, folder: _Folder, place: Place) -> Iterator[tuple[str, Place]]:
        inner = self._examples_among(folder, place)
        level = self._level(folder, inner, place) if inner else None
        if level != "split" or place.label is not None:  # beside the splits, an image is in none of them
            yield from ((file, place) for file in _without_companions(folder.files))
        if level is not None and (place.label is None or level == "split"):
            place = replace(place, levels=(*place.levels, level))
        roles = names.splits_among(inner, self._name(folder)) if level == "split" else {}
        for name, child in inner.items():
            if level == "split":
                if name in roles:
                    yield from self.visit(child, replace(place, role=roles[name]))
            elif level == "class":
                yield from self.visit(child, replace(place, label=name))
            elif level == "site":
                yield from self.visit(child, replace(place, site=name))
            else:
                yield from self.visit(child, place)

    def _examples_among(self, folder: _Folder, place: Place) -> dict[str, _Folder]:
        inner = folder.folders
        if place.label is not None:
            kept = {name: child for name, child in inner.items() if not names.says_companion(name)}
            return kept if kept or folder.files else inner
        if self.pattern:
            return inner
        if len(stores := list(filter(names.says_images, inner))) == 1 and not any(map(names.role_of, inner)):
            return {name: inner[name] for name in stores}
        return {name: child for name, child in inner.items() if not names.says_unlabelled(name)} or inner

    def _level(self, folder: _Folder, inner: dict[str, _Folder], place: Place) -> str | None:
        """What the folders in `folder` are, or None for one that only wraps others."""
        if place.label is not None:
            return "split" if place.role is None and all(map(names.is_split, inner)) else "any"
        if len(inner) == 1 and self._wraps(folder, next(iter(inner.values())), place):
            return None
        if self.pattern:
            return self.pattern[len(place.levels)] if len(place.levels) < len(self.pattern) else "any"
        level = self._infer(folder, inner, place)
        return "any" if level == "class" and self.classless else level

    def _wraps(self, folder: _Folder, only: _Folder, place: Place) -> bool:
        if names.is_split(only.name):
            return names.role_of(only.name) == place.role or len(_roles(only.folders)) > 1
        if only.name == folder.name or (only.name not in self.known and names.are_pieces([only.name])):
            return True
        return bool(only.folders) and only.name not in self.known and not (self.pattern and place.levels)

    def _infer(self, folder: _Folder, inner: dict[str, _Folder], place: Place) -> str:
        if _are_splits(inner) and (place.role is None or len(_roles(inner)) > 1):
            return "split"
        divided = [child for child in inner.values() if _are_splits(child.folders)]
        if names.are_folds(inner) and divided:
            raise InputError(
                f"{self._name(folder)} holds {some(list(inner), 3)}, each with splits of its own, so one's "
                "test images may be another's training images. Give the path of one of them."
            )
        if names.are_pieces(inner):
            return "any"
        if place.site is None and names.are_sites(inner) and len(inner) > 1:
            return "site"
        if divided:
            splits = [split for child in divided for split in child.folders.values()]
            classes = [name for split in splits for name in split.folders if not names.are_pieces([name])]
            return "site" if place.site is None and (classes or self.classless) else "class"
        if not self.classless:
            self._check_classes(folder, inner, place)
        return "class"

    def _check_classes(self, folder: _Folder, inner: dict[str, _Folder], place: Place) -> None:
        """Refuse folders that could as well be something else."""

        def flag(*levels: str) -> str:
            return f"--layout {'/'.join((*place.levels, *levels))}"

        where, as_classes = self._name(folder), f"{flag('class')} takes {some(list(inner), 4)} as the classes"
        everyday = _EVERYDAY if _BESIDE_TRAINING.isdisjoint(map(str.lower, inner)) else ()
        for name, child in inner.items():
            if (
                names.is_split(name)
                and place.role is None
                and (child.folders or name.lower() not in everyday)
            ):
                others = some([other for other in inner if other != name], 3)
                raise InputError(
                    f"In {where}, {name} looks like a split, but {others} beside it does not. {as_classes}, "
                    f"and {flag('split', 'class')} uses only the splits. Or call them train, val and test."
                )
            if names.says_companion(name) and _mirrors(child, inner):
                raise InputError(
                    f"In {where}, the files of {name} are named after the other images, so they may be masks "
                    f"or previews. If so, move them away. Otherwise {as_classes}."
                )
        below = Counter(
            name
            for child in inner.values()
            for name in _unwrapped(child).folders
            if not (names.are_pieces([name]) or names.says_companion(name))
        )
        if shared := [name for name, count in below.items() if count > 1]:
            raise InputError(
                f"{where} can be read in two ways. {flag('site', 'class')} takes {some(shared, 4)} as the "
                f"classes, with a client for each folder above them, and {flag('any', 'class')} pools those. "
                f"{as_classes}. If they are splits, call them train, val and test."
            )

    def _name(self, folder: _Folder) -> str:
        return f"{self.where}{folder.path}"


def _roles(folders: Iterable[str]) -> set[Role | None]:
    return set(map(names.role_of, folders)) - {None}


def _are_splits(folders: dict[str, _Folder]) -> bool:
    """Among classes, a few may mention a split by chance: "bullet train" and "test tube"."""
    named = [name for name in folders if names.role_of(name) is not None]
    if len(_roles(named)) > 1:
        return 2 * len(named) >= len(folders) or sum(map(names.is_split, named)) > 1
    if len(named) == len(folders):
        return any(map(names.is_split, named)) or (names.are_numbered(named) and len(named) > 0)
    return any(names.is_split(name) and len(names.words(name)) > 1 for name in named)


def _unwrapped(folder: _Folder) -> _Folder:
    for name, child in folder.folders.items():
        if len(folder.folders) == 1 and (name == folder.name or names.are_pieces([name])):
            return _unwrapped(child)
    return folder


def _mirrors(folder: _Folder, siblings: dict[str, _Folder]) -> bool:
    if any(not _NEGATIONS.isdisjoint(names.words(name)) for name in siblings):  # mask and no_mask
        return False
    own = folder.image_ids()
    others = set().union(*(other.image_ids() for other in siblings.values() if other is not folder))
    return 2 * len(own & others) > len(own)


def _without_companions(files: list[str]) -> list[str]:
    ids = {file: names.image_id(file) for file in files}
    examples = {stem for stem, companion in ids.values() if not companion}
    return [file for file, (stem, companion) in ids.items() if not (companion and stem in examples)]


def _legacy_places(root: _Folder, known: Collection[str]) -> Iterator[tuple[str, Place]]:
    """The top folders are classes, or splits that hold classes. Every image below a class counts."""
    while len(root.folders) == 1:
        (only,) = root.folders.values()
        if only.name.lower() in ROLE_NAMES or only.name in known or not only.folders:
            break
        root = only
    splits = {name: folder for name, folder in root.folders.items() if name.lower() in ROLE_NAMES}
    if any(split.folders for split in splits.values()) or 1 < len(splits) == len(root.folders):
        tops = [(x, Place(role=ROLE_NAMES[name.lower()], levels=("split",))) for name, x in splits.items()]
    else:
        tops = [(root, Place())]
    for top, place in tops:
        yield from ((file, place) for file in top.files)
        for name, folder in top.folders.items():
            labelled = replace(place, label=name, levels=(*place.levels, "class"))
            yield from ((file, labelled) for below in folder.walk() for file in below.files)
