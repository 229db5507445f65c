"""The one place that decides how the data at a path is stored, from all its files' names."""

import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from posixpath import dirname

import numpy as np

from fedglad.config.data import LEGACY, DataSettings, SourceSettings
from fedglad.core.errors import InputError
from fedglad.data import names
from fedglad.data.layout.folders import branching_names
from fedglad.data.layout.images import ADVICE, read_images
from fedglad.data.names import is_image
from fedglad.data.readers.arrays import is_array_file, read_arrays
from fedglad.data.readers.celeba import is_celeba, read_celeba, root_of
from fedglad.data.readers.cifar import is_cifar, read_cifar
from fedglad.data.readers.idx import is_idx, read_idx
from fedglad.data.readers.leaf import is_leaf, read_leaf
from fedglad.data.sites import site_names
from fedglad.data.source import Part, Role, Source, held_out, some
from fedglad.data.tree import Tree, open_tree
from fedglad.events import Listener, Notice

_PARQUET = "parquet files"
_PICTURES_IN_DOCUMENTATION = 20
"""With more image files than this, a folder's data is image files, whatever else it holds."""


def read_own(settings: DataSettings, listener: Listener, known_classes: Collection[str] = ()) -> Source:
    if settings.client_dirs:
        return _read_clients(settings, listener)
    assert settings.data_path is not None
    tree = open_tree(root_of(settings.data_path))
    source = read_tree(tree, settings, listener, known_classes)
    return source if is_celeba(tree) else replace(source, name=settings.data_path.resolve().name)


def read_tree(
    tree: Tree, settings: SourceSettings, listener: Listener, known_classes: Collection[str] = ()
) -> Source:
    if is_celeba(tree):
        return read_celeba(tree, listener)
    images = sum(map(is_image, tree.stamps))
    source = _read_packed(tree, settings, listener) if images <= _PICTURES_IN_DOCUMENTATION else None
    if source is not None and (settings.label_file or settings.layout not in (None, LEGACY)):
        raise InputError(
            f"--layout and --label-file are for image files, and {tree.path} holds {source.layout}."
        )
    if source is not None and settings.label_column and source.layout != _PARQUET:
        raise InputError(
            f"--label-column is for tables, and {tree.path} holds {source.layout}. Leave it out."
        )
    if source is None and images:
        source = read_images(tree, settings, listener, known_classes)
    if source is None or not source.parts:
        found = f"only {some(list(tree.stamps), 5)}" if tree.stamps else "no files"
        raise InputError(
            f"Found no labelled images in {tree.path}: it holds {found}. {ADVICE} "
            "Or give a zip or tar of those, or .npz, .pt, parquet, IDX, CIFAR or LEAF files."
        )
    return source


def _read_packed(tree: Tree, settings: SourceSettings, listener: Listener) -> Source | None:
    """The formats that hold many images in one file."""

    def source(layout: str, parts: Sequence[Part]) -> Source:
        return Source(tree.path.name, parts, layout=layout)

    if any(map(is_idx, tree.stamps)):
        return source("IDX files", read_idx(tree))
    if any(map(is_cifar, tree.stamps)):
        return source("CIFAR batches", read_cifar(tree))
    if files := [name for name in tree.stamps if name.lower().endswith(".parquet")]:
        from fedglad.data.readers.parquet import read_parquet  # pyarrow is optional

        return source(_PARQUET, read_parquet(tree, _roles(tree, files, listener), settings, listener))
    if files := [name for name in tree.stamps if is_leaf(tree, name)]:
        return source("LEAF's JSON", read_leaf(tree, _roles(tree, files, listener), settings))
    if files := list(filter(is_array_file, tree.stamps)):
        paths = {name: Path(tree.where(name)) for name in files}
        if not all(path.is_file() for path in paths.values()):
            raise InputError(f"{tree.path} holds {some(files)}. Unpack it, and give the file or its folder.")
        roles = _roles(tree, files, listener) if len(files) > 1 else {files[0]: Role.TRAIN}
        parts = [
            x for name, role in roles.items() for x in read_arrays(paths[name], listener, role, settings)
        ]
        return source("arrays", parts)
    return None


def _roles(tree: Tree, files: list[str], listener: Listener) -> dict[str, Role]:
    """Each file's split, from the last step of its path that names one: data/test-00000-of-00001.parquet."""

    def telling_step(name: str) -> str:
        steps = name.rpartition(".")[0].split("/")
        step = next((step for step in reversed(steps) if names.role_of(step) is not None), steps[-1])
        return names.without_shard(step)

    steps = {name: telling_step(name) for name in files}
    splits = names.splits_among(dict.fromkeys(steps.values()), tree.path)
    if not splits and not names.are_numbered(steps.values()):
        raise InputError(
            f"{tree.path} holds {some(files, 4)}. If they are splits, call them train, val and test. "
            "If they are clients, give them to --client-dirs."
        )
    roles = {x: splits.get(step, Role.TRAIN) for x, step in steps.items() if step in splits or not splits}
    for role in Role:
        folders = sorted({dirname(name) or "." for name in roles if roles[name] == role})
        if len(folders) > 1:
            raise InputError(
                f"{tree.path} has {role.name.lower()} data in {some(folders)}. Give one of those folders or, "
                "if they are clients, give them to --client-dirs."
            )
    if unused := [name for name in files if name not in roles]:
        listener(Notice(f"Not used in {tree.path}, as in none of the splits: {some(unused)}."))
    return roles


def _read_clients(settings: DataSettings, listener: Listener) -> Source:
    """Each client's data, then any test data, which takes the place of the clients' own."""
    _check_apart(settings.client_dirs)
    paths = [*settings.client_dirs, *filter(None, [settings.data_path])]
    trees = [open_tree(path) for path in paths]
    # A site may have one class, which looks like a folder that wraps its data.
    known = set().union(*(branching_names(filter(is_image, tree.stamps)) for tree in trees))
    sources = [read_tree(tree, settings, listener, known) for tree in trees]
    layout = some(list(dict.fromkeys(source.layout for source in sources)), 3)
    offered = sources.pop().parts if settings.data_path else []
    sites = site_names(settings.client_dirs)
    parts = [
        replace(part, clients=np.full(len(part.labels), site, object))
        for site, source in zip(sites, sources, strict=True)
        for part in source.parts
    ]
    tests = [replace(part, clients=None) for part in held_out(offered)]
    if len(tests) < len(offered):
        listener(
            Notice("The training split at --data-path is not used: --client-dirs gives the training data.")
        )
    replaced = {part.role for part in tests if settings.layout != LEGACY}
    if any(part.role in replaced for part in parts):
        listener(Notice("--data-path gives the test data, so the clients' own is not used."))
        parts = [part for part in parts if part.role not in replaced]
    if settings.data_path and any(_overlap(settings.data_path, path) for path in settings.client_dirs):
        _check_unseen(tests, parts, settings.data_path)
    name = some([path.name for path in settings.client_dirs], 3)
    return Source(name, parts + tests, layout=layout, clients=tuple(sites))


def _overlap(one: Path, other: Path) -> bool:
    return one.resolve().is_relative_to(other.resolve()) or other.resolve().is_relative_to(one.resolve())


def _check_apart(paths: Sequence[Path]) -> None:
    real: dict[Path, Path] = {}
    for path in sorted(paths, key=Path.resolve):
        if other := next((real[x] for x in (path.resolve(), *path.resolve().parents) if x in real), None):
            raise InputError(
                f"{path} and {other} hold the same files, which would count twice. "
                "Give each client a folder of its own."
            )
        real[path.resolve()] = path


def _check_unseen(tests: Sequence[Part], parts: Sequence[Part], path: Path) -> None:
    def files(chosen: Sequence[Part]) -> set[str]:
        return {os.path.realpath(name) for part in chosen for name in part.names()}

    if shared := files(tests) & files(parts):
        raise InputError(
            f"{path} has no test split of its own: {min(shared)} is a client's image too, and would count "
            "twice. Give --data-path images that no client has, or leave it out."
        )
