"""Tables in text files, and matching their rows to images."""

import csv
import io
import json
import posixpath
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from fedglad.core.errors import InputError
from fedglad.data.classes import composed
from fedglad.data.names import is_image, words
from fedglad.data.tree import READ_ERRORS, Tree

MAX_BYTES = 256 << 20
TEXT = (".csv", ".tsv", ".txt")
RECORDS = (".json", ".jsonl", ".ndjson")
WORKBOOKS = (".xlsx", ".xls", ".ods")

_SEPARATORS = "\t;,| "
"""In order of preference: a file with semicolons may have a comma in every number."""
_SNIFFED_LINES, _SNIFFED_WIDTH = 20, 4096
_HEADING_ROWS = 10
_NAMING_IMAGES = {"image", "img", "file", "filename", "fname", "path", "filepath", "photo", "picture", "name"}

NUMBER = re.compile(r"-?[\d.,]+")

Rows = list[list[str]]


@dataclass(frozen=True, eq=False)
class Table:
    where: str
    files: Sequence[str]
    """The cells that name images."""
    columns: dict[str, Sequence[str]]
    """The others, by heading, or by number from 1 if the table has none."""
    heading: str | None
    """That of the images' column, which may be blank, or None if the table has no headings."""

    @property
    def headed(self) -> bool:
        return self.heading is not None

    def rows_of(self, paths: Sequence[str]) -> list[list[int]]:
        """For each path, the rows that name the longest ending of it."""
        cells = [_key(cell) for cell in self.files]
        shared = posixpath.commonprefix([cell for cell in cells if "/" in cell]).split("/")[:-1]
        keys = list(map(_key, paths))
        for dropped in range(len(shared) + 1):  # the table may have been written on another machine
            rows, prefix = defaultdict(list), "".join(f"{step}/" for step in shared[:dropped])
            for row, cell in enumerate(cells):
                rows[cell.removeprefix(prefix)].append(row)
            found = [next((rows[end] for end in _endings(key) if end in rows), []) for key in keys]
            if any(found):
                break
        return self._exact_first(paths, found)

    def _exact_first(self, paths: Sequence[str], found: list[list[int]]) -> list[list[int]]:
        """Where 1.jpg and 1.png both exist, a row that spells out one of them is not about the other."""
        exact = [
            [row for row in rows if _base(self.files[row]) == _base(path)]
            for path, rows in zip(paths, found, strict=True)
        ]
        taken = {row for rows in exact for row in rows}
        return [own or [x for x in rows if x not in taken] for own, rows in zip(exact, found, strict=True)]


def image_keys(paths: Collection[str]) -> set[str]:
    """What `read_table` knows these images by."""
    return {_key(_base(path)) for path in paths}


def read_table(tree: Tree, name: str, images: set[str]) -> Table | None:
    """The table in a file, or None if no column of it names any of the `images`."""
    where = tree.where(name)
    if name.lower().endswith(WORKBOOKS):
        raise InputError(f"{where} is a workbook, which cannot be read. Save it as CSV UTF-8.")
    try:
        text = tree.read(name, MAX_BYTES).decode("utf-8-sig")
        rows = _records(text, name) if name.lower().endswith(RECORDS) else _cells(text)
    except UnicodeDecodeError:
        raise InputError(f"{where} is not UTF-8 text. Save it as CSV UTF-8.") from None
    except (*READ_ERRORS, ValueError, csv.Error) as error:
        raise InputError(f"Cannot read {where} as a table: {error}. Correct it, or save it again.") from None
    column = _image_column(rows, images)
    return None if column is None else _arrange(where, rows, column, images)


def _cells(text: str) -> Rows:
    lines = list(io.StringIO(text, newline=None))
    rows = csv.reader(lines, delimiter=_separator(lines), skipinitialspace=True)
    return [list(map(sys.intern, map(str.strip, row))) for row in rows]


def _separator(lines: list[str]) -> str:
    filled = [line for line in lines if line.strip()]
    middle = filled[len(filled) // 2 :][:_SNIFFED_LINES]  # away from any title
    sample = [re.sub(" +", " ", line[:_SNIFFED_WIDTH].strip(" \n")) for line in middle]
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_SEPARATORS)
    for count in (len(sample), 1):  # one line will do where they are uneven
        with suppress(csv.Error):
            return sniffer.sniff("\n".join(sample[:count]), _SEPARATORS).delimiter
    return ","  # a single column


def _records(text: str, name: str) -> Rows:
    """A record a line; or a list of records or of rows, or a mapping from image to label."""
    content: Any
    if name.lower().endswith(".json"):
        content = json.loads(text)
        if isinstance(content, dict):
            content = next(iter(content.values())) if len(content) == 1 else list(map(list, content.items()))
    else:
        content = [_record(*line) for line in enumerate(io.StringIO(text, None), 1) if line[1].strip()]
    if not isinstance(content, list):
        return []
    if all(isinstance(record, dict) for record in content):
        heading = list(dict.fromkeys(key for record in content for key in record))
        content = [heading, *([record.get(key) for key in heading] for record in content)]
    rows = (row if isinstance(row, list) else [row] for row in content)
    return [["" if cell is None else str(cell).strip() for cell in row] for row in rows]


def _record(number: int, line: str) -> Any:
    try:
        return json.loads(line)
    except ValueError:
        raise ValueError(f"line {number:,} is not one JSON record") from None


def _image_column(rows: Rows, images: set[str]) -> int | None:
    """Numbers may match by chance, as an index does, so an extension or a telling heading counts for more."""
    sample = [row for row in rows if any(row)]
    hits: dict[int, set[str]] = defaultdict(set)
    for column in range(max(map(len, sample), default=0)):
        cells = {row[column] for row in sample if column < len(row)}
        if found := {cell for cell in cells if cell and _key(_base(cell)) in images}:
            hits[column] = found

    def merit(column: int) -> tuple[bool, int, int]:
        above = (row[column] for row in sample[:_HEADING_ROWS] if column < len(row))
        return any(map(is_image, hits[column])), max(map(names_images, above), default=0), len(hits[column])

    most = max(map(len, hits.values()), default=0)
    return max((column for column in hits if 2 * len(hits[column]) >= most), key=merit, default=None)


def names_images(heading: str) -> int:
    """How clearly a heading is that of the images' column, from 0 to 2."""
    said = set(words(heading)) if not any(map(str.isdigit, heading)) else set()
    return 2 if said & _NAMING_IMAGES else int(said == {"id"})


def _arrange(where: str, rows: Rows, column: int, images: set[str]) -> Table:
    """Whatever stands above the first image's row is a title, the heading, or about an absent image."""
    widths = {
        number: len(_trimmed(row))
        for number, row in enumerate(rows)
        if column < len(row) and _key(_base(row[column])) in images
    }
    width = Counter(widths.values()).most_common(1)[0][0]
    # A number alone may be a count of the rows, as in CelebA.
    first = next(number for number, cells in widths.items() if cells > 1 or width == 1)

    # Words above a column of numbers are a heading, even if the images' own has a digit, as md5 does.
    filled = [rows[number] for number, cells in widths.items() if cells >= width][:_SNIFFED_LINES]
    numeric = [n for n in range(width) if n != column and all(NUMBER.fullmatch(row[n]) for row in filled)]

    def could_head(row: list[str]) -> bool:
        if len(row) == width - 1 > 1 and column == 0:  # R and CelebA give the first column no name
            return not is_image(row[0])
        cell = row[column] if column < len(row) else "0"
        if len(row) < width or is_image(cell):
            return False
        return not any(map(str.isdigit, cell)) or any(row[place][:1].isalpha() for place in numeric)

    above = [n for n in range(first) if could_head(_trimmed(rows[n]))]
    named = [n for n in above if column < len(rows[n]) and names_images(rows[n][column])]
    top = (named or above or [-1])[-1]
    heading = _trimmed(rows[top]) if above else [str(number + 1) for number in range(width)]
    heading = [""] * (width - len(heading)) + heading
    body = []
    for number, row in enumerate(rows[top + 1 :], top + 2):
        if number <= first and len(_trimmed(row)) < width:  # a title
            continue
        if any(row[len(heading) :]):
            raise InputError(
                f"{where}, line {number:,}, has {len(_trimmed(row))} values for {len(heading)} columns. "
                "Name every column, and put quotes around a value that holds the separator."
            )
        if column < len(row) and row[column]:
            body.append(row if len(row) >= len(heading) else row + [""] * (len(heading) - len(row)))
    if twice := [name for name, count in Counter(heading).items() if name and count > 1]:
        raise InputError(f"{where} names {twice[0]} twice in its heading. Rename one.")
    cells = list(zip(*body, strict=False))
    others = {name: cells[place] for place, name in enumerate(heading) if name and place != column}
    return Table(where, cells[column], dict(others), heading[column] if above else None)


def _trimmed(row: list[str]) -> list[str]:
    end = len(row)
    while end and not row[end - 1]:
        end -= 1
    return row[:end]


def _base(path: str) -> str:
    return path.replace("\\", "/").rpartition("/")[2]


def _key(path: str) -> str:
    """A path without what tables leave out or spreadsheets alter: letter case, extension, leading zeros."""
    path = (path if path.isascii() else composed(path)).replace("\\", "/").casefold().removeprefix("./")
    folder, slash, name = path.rpartition("/")
    stem = name.rpartition(".")[0] if is_image(name) or name.endswith(".0") else name
    return folder + slash + (stem.lstrip("0") or "0" if stem.isdecimal() else stem)


def _endings(path: str) -> Iterator[str]:
    while path:
        yield path
        path = path[1:] if path.startswith("/") else path.partition("/")[2]
