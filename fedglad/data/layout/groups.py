"""Which images must share a split, such as one patient's (--groups), and which client holds each."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from fedglad.config.data import NO_COLUMN, SourceSettings
from fedglad.core.errors import InputError
from fedglad.data.columns import Columns
from fedglad.data.source import Part, Role, Source, in_order, some
from fedglad.data.tables import image_keys, read_table
from fedglad.data.tree import open_tree
from fedglad.events import Listener, Notice


def with_groups_file(source: Source, settings: SourceSettings) -> Source:
    """The data with the groups, and any clients, that the table at --groups gives."""
    if (path := settings.groups) is None:
        return source
    names = source.names()
    if (table := read_table(open_tree(path), path.name, image_keys(names))) is None:
        raise InputError(
            f"No column of {path} names the images, such as {names[0]}. Write a line `file,group` for each."
        )
    columns, rows = Columns(table.where, table.columns, settings, table.headed), table.rows_of(names)

    def of_each_part(column: str) -> Iterator[np.ndarray]:
        values = columns.names(column)
        found = [{values[row] for row in own} for own in rows]
        if twice := next((name for name, own in zip(names, found, strict=True) if len(own) > 1), None):
            raise InputError(
                f"{path} puts {twice} in two groups. If those are different files, give their folders too."
            )
        cells = (min(own, default="") for own in found)
        return (np.array(list(islice(cells, len(part.labels))), object) for part in source.parts)

    grouped = zip(source.parts, of_each_part(columns.needed_group_column()), strict=True)
    parts = [replace(part, groups=groups) for part, groups in grouped]
    if (column := columns.client_column()) is not None and not source.clients:
        parts = [replace(x, clients=clients) for x, clients in zip(parts, of_each_part(column), strict=True)]
    return replace(source, parts=parts)


def number_groups(source: Source, settings: SourceSettings, listener: Listener) -> np.ndarray:
    """A number for each image, which those of one group share."""
    groups = _joined(source.parts, [part.groups for part in source.parts])
    asked = settings.groups is not None or (settings.group_column or NO_COLUMN).lower() != NO_COLUMN
    if asked and not groups.all():
        names = source.names()
        raise InputError(
            f"{settings.groups or 'The column ' + str(settings.group_column)} gives no group for "
            f"{some([names[place] for place in np.flatnonzero(groups == '')], 3)}. Check the column's "
            "name, and that each image has a row, with its name or the end of its path."
        )
    roles = source.roles.tolist()
    last_role = dict(zip(groups, roles, strict=True))
    if shared := sorted({x for x, role in zip(groups, roles, strict=True) if x and role != last_role[x]}):
        if asked:
            raise InputError(
                f"The data's own splits share the groups {some(shared)}, so scores would flatter. "
                "Move each into one split, or merge the splits and let fedglad make them."
            )
        listener(Notice("The data's own splits share patients or other groups, so scores may flatter."))
    first: dict[str, int] = {}
    return np.array([first.setdefault(x, place) if x else place for place, x in enumerate(groups)], np.int64)


def number_clients(source: Source, settings: SourceSettings) -> tuple[tuple[str, ...], np.ndarray]:
    """The clients, if the data came divided, and each image's place among them, or -1 if it has none."""
    owners = _joined(source.parts, [part.clients for part in source.parts])
    trained = source.roles == Role.TRAIN
    if not owners[trained].any():
        if (settings.client_column or NO_COLUMN).lower() != NO_COLUMN:
            raise InputError(f"No table of {source.name} has a column called {settings.client_column!r}.")
        return (), np.full(len(owners), -1)
    if not owners[trained].all():
        names = source.names()
        lost = [names[place] for place in np.flatnonzero(trained & (owners == ""))]
        raise InputError(f"No client is given for {some(lost, 3)}. Give each training image one.")
    clients = source.clients or tuple(in_order(set(owners[trained])))
    places = {name: place for place, name in enumerate(clients)}
    return clients, np.array([places.get(owner, len(clients)) if owner else -1 for owner in owners], np.int64)


def _joined(parts: Sequence[Part], values: Sequence[np.ndarray | None]) -> np.ndarray:
    pairs = zip(parts, values, strict=True)
    return np.concatenate([np.full(len(part.labels), "", object) if x is None else x for part, x in pairs])
