"""Finding out how the data at a path is stored."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from fedglad.config.data import DataSettings
from fedglad.data.readers.arrays import is_array_file, read_arrays
from fedglad.data.readers.celeba import celeba_source, is_celeba, read_celeba, root_of
from fedglad.data.readers.cifar import is_cifar, read_cifar
from fedglad.data.readers.folders import LAYOUT, is_image, read_folders
from fedglad.data.readers.idx import is_idx, read_idx
from fedglad.data.source import Part, Role, Source, some
from fedglad.data.tree import Tree, open_tree
from fedglad.errors import InputError
from fedglad.events import Listener, Notice

_PICTURES_IN_DOCUMENTATION = 20
"""With more image files than this, a folder is class folders, whatever else it holds."""


def read_own(settings: DataSettings, listener: Listener, known_classes: Collection[str] = ()) -> Source:
    if settings.client_dirs:
        return _read_clients(settings, listener)
    assert settings.data_path is not None
    tree = open_tree(root_of(settings.data_path))
    if is_celeba(tree):
        return celeba_source(tree, listener)
    return Source(settings.data_path.resolve().name, read_tree(tree, listener, known_classes))


def read_tree(tree: Tree, listener: Listener, known_classes: Collection[str] = ()) -> list[Part]:
    if is_celeba(tree):
        return read_celeba(tree, listener)
    images = sum(map(is_image, tree.stamps))
    parts = _read_packed(tree, listener) if images <= _PICTURES_IN_DOCUMENTATION else None
    if parts is None and images:
        parts = read_folders(tree, listener, known_classes)
    if not parts:
        found = f"only {some(list(tree.stamps), 5)}" if tree.stamps else "no files"
        raise InputError(
            f"Found no labelled images in {tree.path}: it holds {found}. {LAYOUT} "
            "Or give a zip or tar of such folders, or .npz, .pt, parquet, IDX or CIFAR files."
        )
    return parts


def _read_packed(tree: Tree, listener: Listener) -> list[Part] | None:
    """The formats that hold many images in one file."""
    if any(map(is_idx, tree.stamps)):
        return read_idx(tree)
    if any(map(is_cifar, tree.stamps)):
        return read_cifar(tree)
    if tables := [name for name in tree.stamps if name.lower().endswith(".parquet")]:
        from fedglad.data.readers.parquet import read_parquet  # pyarrow is optional

        return read_parquet(tree, tables, listener)
    if arrays := [Path(tree.where(name)) for name in tree.stamps if is_array_file(name)]:
        if len(arrays) == 1 and arrays[0].is_file():
            return read_arrays(arrays[0])
        raise InputError(
            f"{tree.path} holds {some([path.name for path in arrays])}. "
            "Give one such file, outside any archive, that has all the splits."
        )
    return None


def _read_clients(settings: DataSettings, listener: Listener) -> Source:
    """Each client's data, then any test data. Their validation and test splits are pooled."""
    paths = [*settings.client_dirs, *filter(None, [settings.data_path])]
    _check_apart(paths)
    trees = [open_tree(path) for path in paths]
    # The top folders of a site with several are classes, or splits. Elsewhere, one of them may stand alone.
    tops = [
        {name.partition("/")[0] for name in tree.stamps if "/" in name and is_image(name)} for tree in trees
    ]
    known_classes = {top for folders in tops if len(folders) > 1 for top in folders}
    sites = [read_tree(tree, listener, known_classes) for tree in trees]
    offered = sites.pop() if settings.data_path else []
    if len(tests := held_out(offered)) < len(offered):
        listener(
            Notice("The training split at --data-path is not used: --client-dirs gives the training data.")
        )
    parts = [replace(part, client=client) for client, site in enumerate(sites) for part in site]
    return Source(some([path.name for path in settings.client_dirs], 3), parts + tests)


def held_out(parts: Sequence[Part]) -> list[Part]:
    """The parts of data that serves only for testing: its test and validation splits, or else all of it."""
    kept = [part for part in parts if part.role != Role.TRAIN] or list(parts)
    if any(part.role == Role.TEST for part in kept):
        return kept
    return [replace(part, role=Role.TEST) for part in kept]


def _check_apart(paths: list[Path]) -> None:
    real = [path.resolve() for path in paths]
    for index, path in enumerate(real):
        for other in real[:index] + real[index + 1 :]:
            if path.is_relative_to(other):
                raise InputError(
                    f"{path} lies within {other}, so its images would count twice. "
                    "Give each client, and the test data, a folder of its own."
                )
