"""MNIST's IDX format, gzipped or not."""

import gzip
import math
import re
import struct
from collections import defaultdict
from typing import IO

import numpy as np

from fedglad.data.readers.values import array_part
from fedglad.data.source import ROLE_NAMES, Part, Role, some
from fedglad.data.tree import READ_ERRORS, Tree
from fedglad.errors import InputError

MAX_BYTES = 8 << 30

_NAME = re.compile(
    r"(?P<prefix>.*?)(?P<split>train|t10k|test|val)[-_](?P<kind>images|labels)[-._]idx\d[-.]ubyte(\.gz)?",
    re.I,
)
_ROLES = ROLE_NAMES | {"t10k": Role.TEST}
_UNSIGNED_BYTES = b"\0\0\x08"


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
    try:
        with tree.open(name) as file:
            gzipped = file.read(2) == b"\x1f\x8b"  # browsers unzip a file and keep its name
            file.seek(0)
            return _parse(gzip.GzipFile(fileobj=file) if gzipped else file)
    except (*READ_ERRORS, ValueError, struct.error) as error:
        raise InputError(f"Cannot read {tree.where(name)}: {error}. Delete it, and get it again.") from None


def _parse(file: IO[bytes] | gzip.GzipFile) -> np.ndarray:
    magic, dimensions = struct.unpack("3sB", file.read(4))
    if magic != _UNSIGNED_BYTES:
        raise ValueError("it is not an IDX file of unsigned bytes")
    shape = struct.unpack(f">{dimensions}I", file.read(4 * dimensions))
    size = math.prod(shape)
    if size > MAX_BYTES:
        raise ValueError(f"it is above the limit of {MAX_BYTES >> 30} GiB")
    content = bytearray()  # it grows with what is there: one read would allocate all that is declared
    while len(content) <= size and (chunk := file.read(1 << 20)):
        content += chunk
    if len(content) != size:
        raise ValueError(f"it does not hold the {size:,} values that its header declares")
    return np.frombuffer(content, np.uint8).reshape(shape)
