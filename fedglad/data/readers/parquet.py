"""Parquet files as Hugging Face publishes them: encoded images in one column, labels in another."""

import bisect
import itertools
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from fedglad.config.data import SourceSettings
from fedglad.core.errors import InputError
from fedglad.data.columns import Columns
from fedglad.data.readers.image_files import decode_image
from fedglad.data.readers.values import NO_LABEL, labelled_part
from fedglad.data.source import Part, Role, UnreadableImage
from fedglad.data.tree import READ_ERRORS, Tree
from fedglad.events import Listener

try:
    import pyarrow as pa
    import pyarrow.parquet as pq
except ImportError:
    raise InputError("Reading parquet files needs pyarrow. Install it: pip install pyarrow") from None

MAX_ROW_GROUP_BYTES = 8 << 30

_IMAGE_COLUMNS = ("image", "img")
_LABEL_COLUMNS = ("label", "labels", "fine_label")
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
        number = bisect.bisect_right(self.starts, index) - 1
        values = self.row_groups(self.file, self.column, number)
        if isinstance(values, str):
            raise UnreadableImage(values)
        cell = values[index - self.starts[number]].as_py()
        content = cell["bytes"] if isinstance(cell, dict) else cell
        if not isinstance(content, bytes):
            raise UnreadableImage("the row has no image bytes")
        return decode_image(content)

    def fingerprint(self) -> str:
        return f"{self.tree.fingerprint} {self.file}"


def read_parquet(
    tree: Tree, roles: dict[str, Role], settings: SourceSettings, listener: Listener
) -> list[Part]:
    @lru_cache(maxsize=1)  # rows are read in order, so memory holds one row group of one file
    def row_groups(file: str, column: str, number: int) -> Any:
        try:
            with tree.open(file) as stream:
                return pq.ParquetFile(stream).read_row_group(number, [column]).column(0)
        except _ERRORS as error:
            return f"its row group is damaged ({error})"

    parts = []
    for file, role in roles.items():
        try:
            parts += _parts(tree, file, role, row_groups, settings, listener)
        except _ERRORS as error:
            raise InputError(f"Cannot read {tree.where(file)} as parquet: {error} Get it again.") from None
    return parts


def _parts(
    tree: Tree, file: str, role: Role, row_groups: RowGroups, settings: SourceSettings, listener: Listener
) -> list[Part]:
    title = tree.where(file)
    with tree.open(file) as stream:
        table = pq.ParquetFile(stream)
        schema, class_names = table.schema_arrow, _class_names(table.schema_arrow)
        chunks = [table.metadata.row_group(n) for n in range(table.num_row_groups)]
        if any(chunk.total_byte_size > MAX_ROW_GROUP_BYTES for chunk in chunks):
            raise InputError(
                f"{title} has a row group above the limit of {MAX_ROW_GROUP_BYTES >> 30} GiB. "
                "Save it with a smaller row_group_size."
            )
        encoded = [field.name for field in schema if _holds_bytes(field.type)]
        values = table.read([name for name in schema.names if name not in encoded]).to_pydict()
    starts = list(itertools.accumulate((chunk.num_rows for chunk in chunks), initial=0))
    if not (count := starts[-1]):
        return []
    rows = _Rows(tree, file, _image_column(title, encoded), starts, row_groups)
    cells = {name: ["" if cell is None else str(cell) for cell in column] for name, column in values.items()}
    columns = Columns(title, cells, settings)
    named = (
        []
        if settings.label_column
        else [x for x in values if x.lower() in _LABEL_COLUMNS] or list(class_names)
    )
    if len(candidates := named if len(named) == 1 else columns.label_candidates(by_name=True)) != 1:
        return [Part.without_labels(role, rows, count, str(columns.unclear()))]
    labels = values[candidates[0]]
    if all(label in (None, NO_LABEL) for label in labels):
        return [Part.without_labels(role, rows, count, f"{title} has no labels. Give a split that has.")]
    return columns.divide(labelled_part(role, rows, labels, class_names.get(candidates[0]), title), listener)


def _holds_bytes(kind: Any) -> bool:
    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)


def _image_column(title: str, encoded: list[str]) -> str:
    found = [name for name in encoded if name.lower() in _IMAGE_COLUMNS][:1] or encoded
    if len(found) != 1:
        raise InputError(f"Cannot tell which column of {title} holds encoded image files. Name it 'image'.")
    return found[0]


def _class_names(schema: Any) -> dict[str, list[Any]]:
    """The names that Hugging Face records for each column of class numbers."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {column: list(feature["names"]) for column, feature in features.items() if "names" in feature}
    except (TypeError, LookupError, ValueError, AttributeError, RecursionError):
        return {}
