"""The file that says which images belong together, such as those of one patient."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedglad.data.classes import composed
from fedglad.data.source import Part, some
from fedglad.errors import InputError
from fedglad.files import read_text

MAX_BYTES = 256 << 20


def read_groups(path: Path, parts: Sequence[Part]) -> np.ndarray:
    """A group number for each image, through all parts in order."""
    table = _read_table(path)
    names = [part.images.name(index) for part in parts for index in range(len(part.labels))]
    groups = [_look_up(table, name) for name in names]
    if missing := [name for name, group in zip(names, groups, strict=True) if not group]:
        raise InputError(
            f"{path} gives no group for {some(missing, 3)}. Add a line `file,group` for each image, "
            "where file is its name or the end of its path."
        )
    roles = [part.role for part in parts for _ in part.labels]
    last_role = dict(zip(groups, roles, strict=True))
    if shared := sorted(
        {group for group, role in zip(groups, roles, strict=True) if role != last_role[group]}
    ):
        raise InputError(
            f"The data's own splits share the groups {some(shared)}, so scores would flatter. "
            "Move each into one split, or merge the splits and let fedglad make them."
        )
    numbers = {group: number for number, group in enumerate(last_role)}
    return np.array([numbers[group] for group in groups])


def _read_table(path: Path) -> dict[str, str]:
    """From file to group. A heading needs no care: it is a line that matches no image."""
    text = read_text(path, MAX_BYTES).lstrip()
    delimiter = max("\t;,", key=text.partition("\n")[0].count)
    rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    table: dict[str, str] = {}
    try:
        for row in rows:
            name, group, *extra = (cell.strip() for cell in (*row, "", ""))
            if any(extra):
                raise InputError(f"{path}, line {rows.line_num}, has more than two columns. Keep file,group.")
            if name and table.setdefault(_tidy(name), group) != group:
                raise InputError(
                    f"{path} puts {name} in two groups. If those are different files, give their folders too."
                )
    except csv.Error as error:
        raise InputError(f"{path} is not a CSV file: {error}. Write one `file,group` a line.") from None
    return table


def _look_up(table: dict[str, str], name: str) -> str:
    """The group listed for the longest ending of a path, or nothing."""
    ending = _tidy(name)
    while ending and ending not in table:
        ending = ending.partition("/")[2]
    return table.get(ending, "")


def _tidy(name: str) -> str:
    return composed(name).replace("\\", "/").removeprefix("./")
