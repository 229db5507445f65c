"""Parquet files as Hugging Face publishes them: encoded images in one column, labels in another."""

import bisect
import itertools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from fedglad.data.readers.image_files import decode_image
from fedglad.data.readers.values import labelled_part
from fedglad.data.source import ROLE_NAMES, Part, Role, UnreadableImage, some
from fedglad.data.tree import READ_ERRORS, Tree
from fedglad.errors import InputError
from fedglad.events import Listener, Notice

try:
    import pyarrow as pa
    import pyarrow.parquet as pq
except ImportError:
    raise InputError("Reading parquet files needs pyarrow. Install it: pip install pyarrow") from None

MAX_ROW_GROUP_BYTES = 8 << 30

_IMAGE_COLUMNS = ("image", "img")
_LABEL_COLUMNS = ("label", "labels", "fine_label", "class", "target")
_UNLABELLED = {-1, None}
_ERRORS = (*READ_ERRORS, pa.ArrowException)

RowGroups = Callable[[str, str, int], Any]
"""From a file, a column and a row group's number to its values, or the reason why there are none."""


@dataclass(frozen=True, eq=False)
class _Rows:
    tree: Tree
    file: str
    column: str
    starts: list[int]
    """The first row of each row group."""
    row_groups: RowGroups

    def name(self, index: int) -> str:
        return f"{self.tree.where(self.file)}[{index}]"

    def read(self, index: int) -> np.ndarray:
        group = bisect.bisect_right(self.starts, index) - 1
        values = self.row_groups(self.file, self.column, group)
        if isinstance(values, str):
            raise UnreadableImage(values)
        cell = values[index - self.starts[group]].as_py()
        content = cell["bytes"] if isinstance(cell, dict) else cell
        if not isinstance(content, bytes):
            raise UnreadableImage("the row has no image bytes")
        return decode_image(content)

    def fingerprint(self) -> str:
        return f"{self.tree.fingerprint} {self.file}"


def read_parquet(tree: Tree, files: list[str], listener: Listener) -> list[Part]:
    @lru_cache(maxsize=1)  # rows are read in order, so memory holds one row group of one file
    def row_groups(file: str, column: str, group: int) -> Any:
        try:
            with tree.open(file) as stream:
                return pq.ParquetFile(stream).read_row_group(group, [column]).column(0)
        except _ERRORS as error:
            return f"its row group is damaged ({error})"

    roles = {file: _role(file) for file in files}
    for role in Role:
        folders = sorted({file.rpartition("/")[0] or "." for file in files if roles[file] == role})
        if len(folders) > 1:
            raise InputError(f"{tree.path} has parquet files in {some(folders)}. Give one of those folders.")
    parts = []
    for file in files:
        try:
            part = _part(tree, file, roles[file], row_groups)
        except _ERRORS as error:
            raise InputError(f"Cannot read {tree.where(file)} as parquet: {error} Get it again.") from None
        if part is None:
            listener(Notice(f"Not used, as it has no labels: {tree.where(file)}."))
        else:
            parts.append(part)
    return parts


def _role(file: str) -> Role:
    """The last word of the path that names a split, as in data/test-00000-of-00001.parquet."""
    words = [word for word in re.split("[^a-z]+", file.lower()) if word in ROLE_NAMES]
    return ROLE_NAMES[words[-1]] if words else Role.TRAIN


def _part(tree: Tree, file: str, role: Role, row_groups: RowGroups) -> Part | None:
    title = tree.where(file)
    with tree.open(file) as stream:
        table = pq.ParquetFile(stream)
        schema, class_names = table.schema_arrow, _class_names(table.schema_arrow)
        groups = [table.metadata.row_group(group) for group in range(table.num_row_groups)]
        if any(group.total_byte_size > MAX_ROW_GROUP_BYTES for group in groups):
            raise InputError(
                f"{title} has a row group above the limit of {MAX_ROW_GROUP_BYTES >> 30} GiB. "
                "Save it with a smaller row_group_size."
            )
        encoded = [field.name for field in schema if _holds_bytes(field.type)]
        image_column = _column(title, "image", encoded, _IMAGE_COLUMNS, encoded)
        label_column = _column(title, "label", schema.names, _LABEL_COLUMNS, list(class_names))
        labels = table.read([label_column]).column(0).to_pylist()
    if all(not isinstance(label, list | dict) and label in _UNLABELLED for label in labels):
        return None
    starts = list(itertools.accumulate((group.num_rows for group in groups), initial=0))
    rows = _Rows(tree, file, image_column, starts, row_groups)
    return labelled_part(role, rows, labels, class_names.get(label_column), title)


def _holds_bytes(kind: Any) -> bool:
    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)


def _column(title: str, purpose: str, columns: list[str], usual: tuple[str, ...], suited: list[str]) -> str:
    """The column with a usual name, or else the only one of a suitable type."""
    found = [column for name in usual for column in columns if column.lower() == name][:1] or suited
    if len(found) != 1 or found[0] not in columns:
        content = "encoded image files" if purpose == "image" else "classes"
        raise InputError(f"Cannot tell which column of {title} holds {content}. Name it {purpose!r}.")
    return found[0]


def _class_names(schema: Any) -> dict[str, list[Any]]:
    """The names that Hugging Face records for each column of class numbers."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {column: list(feature["names"]) for column, feature in features.items() if "names" in feature}
    except (TypeError, LookupError, ValueError, AttributeError, RecursionError):
        return {}
