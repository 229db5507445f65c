"""Lists with a line for each image: its file name, then values. They are split by blanks, or are CSV."""

import csv
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain

import numpy as np

from fedglad.data.readers.folders import is_image
from fedglad.data.tree import READ_ERRORS, Tree
from fedglad.errors import InputError
from fedglad.events import Listener, Notice
from fedglad.files import decode_text

MAX_BYTES = 256 << 20

_IMAGE_COLUMN = re.compile(
    r"(image|img|file|photo|picture)?[_-]?(id|file|(file_?)?(name|path))?", re.IGNORECASE
)


@dataclass(frozen=True)
class ImageList:
    where: str
    columns: tuple[str, ...]
    """Empty if the list has no heading."""
    places: dict[str, int]
    """From each image's `key` to its row."""
    rows: np.ndarray


def key(name: str) -> str:
    """What an image goes by, whatever its folder and format."""
    return name.replace("\\", "/").rpartition("/")[2].rpartition(".")[0].lower()


def read_list(tree: Tree, name: str, meanings: Mapping[str, int], listener: Listener) -> ImageList:
    """`meanings` has the whole numbers that a cell may hold. pandas may write them as floats."""
    where = tree.where(name)
    try:
        text = decode_text(tree.read(name, MAX_BYTES), where).split("\n")
    except READ_ERRORS as error:
        raise _unreadable(where, error) from None
    delimiter = next((mark for mark in ",;" if mark in "".join(text[:5])), None)
    lines = _cells(text, delimiter, where)
    number, first = next(lines, (0, []))
    stated = int(first[0]) if len(first) == 1 and first[0].isdecimal() and len(first[0]) < 12 else None
    if stated is not None:
        number, first = next(lines, (0, []))
    heading = [] if any(map(is_image, first)) else first
    if heading:
        number, first = next(lines, (0, []))
    if not first:
        raise InputError(f"{where} lists no images. Copy or download it again.")
    start = next((place for place, cell in enumerate(first) if is_image(cell)), 0)  # pandas adds an index
    width = len(first) - start - 1
    # One name too many is the images' own column or, where blanks divide the names, half of a name.
    split_name = not delimiter and len(heading) > width and not _IMAGE_COLUMN.fullmatch(heading[-width - 1])
    if heading and (split_name or not 0 < width <= len(heading) <= len(first)):
        remedy = "Write _ for a blank within a name, and image_id for any name of the images' column."
        raise InputError(
            f"{where} has {len(heading)} names in its heading, and {width} values in line {number}. "
            + (remedy if split_name and width else "Copy or download it again.")
        )

    places: dict[str, int] = {}
    values, spellings = bytearray(), {**meanings, **{f"{cell}.0": x for cell, x in meanings.items()}}
    for line, cells in chain([(number, first)], lines):
        if len(cells) != len(first) or not width or not is_image(cells[start]):
            raise InputError(
                f"{where}, line {line:,}, is not an image's name and {width or 'its'} values. "
                "Correct it or, if the file was cut short, copy it again."
            )
        if places.setdefault(key(cells[start]), len(places)) * width != len(values):
            raise InputError(f"{where}, line {line:,}, lists {cells[start]} a second time. Keep one.")
        try:
            values.extend(map(spellings.__getitem__, cells[start + 1 :]))
        except KeyError as error:
            raise InputError(
                f"{where}, line {line:,}, holds {error.args[0][:40]!r}. Write one of: {', '.join(meanings)}."
            ) from None
    if stated not in (None, len(places)):
        listener(Notice(f"{where} says that it lists {stated:,} images, and it lists {len(places):,}."))
    return ImageList(
        where, tuple(heading[-width:]), places, np.frombuffer(values, np.uint8).reshape(-1, width)
    )


def _cells(lines: list[str], delimiter: str | None, where: str) -> Iterator[tuple[int, list[str]]]:
    """Each line that is not blank, with its number."""
    try:
        rows = (
            ([cell for cell in map(str.strip, row) if cell] for row in csv.reader(lines, delimiter=delimiter))
            if delimiter
            else map(str.split, lines)
        )
        yield from ((number, row) for number, row in enumerate(rows, 1) if row)
    except csv.Error as error:
        raise _unreadable(where, error) from None


def _unreadable(where: str, error: Exception) -> InputError:
    return InputError(f"Cannot read {where}: {error}. Copy or download it again.")
