"""EMNIST (Cohen et al., 2017): six splits of NIST's handwriting, in one archive of IDX files."""

from dataclasses import replace
from pathlib import Path

from torchvision import datasets

from fedglad.config.data import DataSettings
from fedglad.core.errors import InputError
from fedglad.core.files import cache_folder
from fedglad.data.named.published import Published
from fedglad.data.readers.idx import is_idx, read_idx
from fedglad.data.source import ArrayImages, Part, Source
from fedglad.data.tree import Tree, open_tree
from fedglad.events import Listener

EMNIST = Published(
    "EMNIST",
    classes=62,
    url=datasets.EMNIST.url.rpartition("/")[0],
    checksums={"gzip.zip": datasets.EMNIST.md5},
    folder="EMNIST/raw",
)

CHARACTERS = {
    split: {label: name for label, name in enumerate(names) if name != "N/A"}
    for split, names in datasets.EMNIST.classes_split_dict.items()
}
"""Each split's classes, by their stored labels."""


def emnist(settings: DataSettings, listener: Listener) -> Source:
    name = str(settings.dataset)
    split = name.removeprefix("EMNIST-")
    root = settings.data_path or cache_folder("datasets")
    places = filter(Path.exists, (root / EMNIST.folder, root / "gzip", root))
    trees = (_split_in(place, split, deep=False) for place in places)
    tree = next((tree for tree in trees if tree.stamps), None)
    tree = tree or _split_in(_archive(root, settings, listener), split, deep=True)
    if not tree.stamps:
        raise InputError(
            f"{tree.path} has no emnist-{split}-*-ubyte files. Give --data-path the folder that holds them, "
            "or EMNIST's gzip.zip."
        )
    parts = [_upright(part, CHARACTERS[split], name) for part in read_idx(tree)]
    return Source(name, parts, side=32, mean=(0.175,), std=(0.333,))


def _archive(root: Path, settings: DataSettings, listener: Listener) -> Path:
    return root / "gzip.zip" if (root / "gzip.zip").is_file() else EMNIST.locate(settings, listener)


def _split_in(path: Path, split: str, deep: bool) -> Tree:
    """One split's files. Unless `deep`, other folders are not entered: they may hold other datasets."""

    def wanted(name: str) -> bool:
        return name.startswith(f"emnist-{split}-") if is_idx(name) else deep

    tree = open_tree(path, wanted)
    return replace(tree, stamps={name: stamp for name, stamp in tree.stamps.items() if is_idx(name)})


def _upright(part: Part, characters: dict[int, str], name: str) -> Part:
    """The images are stored by columns."""
    assert isinstance(part.images, ArrayImages)
    if strange := [label for label in part.classes if int(label) not in characters]:
        raise InputError(
            f"{part.images.title} has the label {strange[0]}, and those of {name} run from "
            f"{min(characters)} to {max(characters)}. Get the files again."
        )
    images = replace(part.images, array=part.images.array.swapaxes(1, 2))
    return replace(part, images=images, classes=tuple(characters[int(label)] for label in part.classes))
