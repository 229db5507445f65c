"""MNIST's IDX format, gzipped or not."""

import gzip
import io
import re
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

from fedglad.core.errors import InputError
from fedglad.data.cache import private_folder
from fedglad.data.readers.values import array_part
from fedglad.data.source import ROLE_NAMES, Part, Role, some
from fedglad.data.tree import READ_ERRORS, Tree, read_limited

MAX_BYTES = 8 << 30

_NAME = re.compile(
    r"(?P<prefix>.*?)(?P<split>train|t10k|test|val)[-_](?P<kind>images|labels)[-._]idx\d[-.]ubyte(\.gz)?",
    re.I,
)
_ROLES = ROLE_NAMES | {"t10k": Role.TEST}
_GZIP = b"\x1f\x8b"


def is_idx(name: str) -> bool:
    return "ubyte" in name.lower() and _NAME.fullmatch(name) is not None


def read_idx(tree: Tree) -> list[Part]:
    files = _one_set(tree)
    parts = []
    for role in sorted({role for role, _ in files}):
        images, labels = files.get((role, "images")), files.get((role, "labels"))
        if images is None or labels is None:
            raise InputError(
                f"{tree.where(images or labels or '')} lacks its {'labels' if images else 'images'}. "
                "Give the folder that holds all the IDX files."
            )
        parts.append(array_part(role, _array(tree, images), _array(tree, labels), None, tree.where(images)))
    return parts


def _one_set(tree: Tree) -> dict[tuple[Role, str], str]:
    """The files nearest the top. A file and its gzipped copy are the same."""
    matches = [match for name in tree.stamps if (match := _NAME.fullmatch(name))]
    top = min(match.string.count("/") for match in matches)
    sets: dict[str, dict[tuple[Role, str], str]] = defaultdict(dict)
    for match in matches:
        if match.string.count("/") == top:
            sets[match["prefix"]][_ROLES[match["split"].lower()], match["kind"].lower()] = match.string
    if len(sets) > 1:
        starts = some([f"{prefix}*" for prefix in sets])
        raise InputError(
            f"{tree.path} holds several sets of IDX files: {starts}. Give a folder with only one."
        )
    return sets.popitem()[1]


def _array(tree: Tree, name: str) -> np.ndarray:
    from torchvision.datasets.mnist import read_sn3_pascalvincent_tensor  # slow to import

    try:
        content = tree.read(name, MAX_BYTES)
        if content.startswith(_GZIP):  # browsers unzip a file and keep its name
            content = read_limited(gzip.GzipFile(fileobj=io.BytesIO(content)), MAX_BYTES)
        with tempfile.TemporaryDirectory(dir=private_folder("unpacked")) as folder:
            (plain := Path(folder, "idx")).write_bytes(content)
            return read_sn3_pascalvincent_tensor(str(plain)).numpy()
    except (*READ_ERRORS, AssertionError, LookupError, ValueError) as error:
        wrong = "it is not an IDX file, or does not hold what its header declares"
        why = error if isinstance(error, OSError) else wrong
        raise InputError(f"Cannot read {tree.where(name)}: {why}. Delete it, and get it again.") from None
