"""Image files, with what their folders and the tables among them say of each."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from posixpath import basename, dirname

import numpy as np

from fedglad.config.data import LEGACY, SourceSettings
from fedglad.core.errors import InputError
from fedglad.data import names
from fedglad.data.columns import OTHER_ROLE, Columns, same_division
from fedglad.data.layout.folders import Place, place_images
from fedglad.data.names import is_image
from fedglad.data.readers.image_files import ImageFiles
from fedglad.data.source import Part, Role, Source, some
from fedglad.data.tables import RECORDS, TEXT, WORKBOOKS, Table, image_keys, read_table
from fedglad.data.tree import Tree, open_tree
from fedglad.events import Listener, Notice

ADVICE = (
    "Put the images in one folder for each class, such as cats/1.png or train/cats/1.png, "
    "or beside a CSV file with a column of their names and one of their labels."
)

_LABELS = re.compile("label|truth")
_NEVER_LABELS = re.compile(
    r"submission|readme|licen[cs]e|^(classes|class.?names|categories|label.?map)\.", re.IGNORECASE
)


@dataclass
class _Image:
    """What is known of one image."""

    name: str
    place: Place
    label: str | bytes | None
    """A class's name, or a byte for each attribute."""
    role: int | None
    group: str = ""
    client: str = ""
    labelled_in: str | None = None
    """The table that gave the label."""
    placed_in: str | None = None
    """The table that gave the role."""


@dataclass(frozen=True)
class _Listing:
    """A table's rows, each with the image that it is about."""

    name: str
    columns: Columns
    images: list[_Image]
    role: Role | None
    candidates: list[_Image]
    """The images that it might have listed."""
    absent: list[str]


def read_images(
    tree: Tree, settings: SourceSettings, listener: Listener, known_classes: Collection[str] = ()
) -> Source:
    return _ImageReader(tree, settings, listener).source(known_classes)


@dataclass
class _ImageReader:
    tree: Tree
    settings: SourceSettings
    listener: Listener
    attributes: tuple[str, ...] = ()
    used: dict[str, list[str]] = field(default_factory=dict)
    """What each table that was used gave."""
    faults: list[InputError] = field(default_factory=list)
    """Why tables gave no labels. That matters only if nothing else gives any."""

    @property
    def chose_table(self) -> bool:
        layout = self.settings.layout
        named = self.settings.label_file is not None or self.settings.label_column is not None
        return named if layout in (None, LEGACY) else "class" not in str(layout)

    def source(self, known: Collection[str]) -> Source:
        files = list(filter(is_image, self.tree.stamps))
        places = place_images(self.tree.path, files, self.settings.layout, known, self.chose_table)
        images = [_Image(name, x, x.label, x.role, client=x.site or "") for name, x in places.items()]
        listings = [] if self.settings.layout == LEGACY else list(self._listings(images))
        for listing in listings:
            self._take_labels(listing)
        if self.chose_table:
            self._drop_folder_labels(images)
        for listing in listings:
            self._take_the_rest(listing)
        for listing in listings:
            if listing.role == Role.TRAIN and listing.name in self.used:
                _exclude_unlisted(listing)
        kept = [image for image in images if image.role != OTHER_ROLE]
        self._name_the_unused(kept)
        return Source(self.tree.path.name, list(self._parts(kept)), layout=self._describe(kept))

    def _tables(self, keys: set[str]) -> Iterator[tuple[str, Table]]:
        if (chosen := self.settings.label_file) is not None:
            if (table := read_table(open_tree(chosen), chosen.name, keys)) is None:
                raise InputError(
                    f"No column of {chosen} names the images in {self.tree.path}. Check both paths."
                )
            yield chosen.name, table
            return
        for name in self.tree.stamps:
            base = basename(name)
            stem, dot, suffix = base.lower().rpartition(".")
            if dot + suffix not in (*TEXT, *RECORDS, *WORKBOOKS) or _NEVER_LABELS.search(base):
                continue
            if image_keys([stem]) <= keys:  # a caption or a box for one image
                continue
            try:
                if (table := read_table(self.tree, name, keys)) is not None:
                    yield name, table
                elif suffix in ("csv", "tsv", "jsonl"):
                    problem = f"No column of {self.tree.where(name)} names the images."
                    self.faults.append(InputError(f"{problem} Give one their file names, or move it away."))
            except InputError as error:
                if (
                    suffix in ("csv", "tsv", "jsonl") or _LABELS.search(stem)
                ) and self.settings.layout is None:
                    raise InputError(f"{error} If folders give the classes, --layout says so.") from None
                self.faults.append(error)

    def _listings(self, images: list[_Image]) -> Iterator[_Listing]:
        tables = dict(self._tables(image_keys([image.name for image in images])))
        below: dict[str, list[_Image]] = {dirname(name): [] for name in tables}
        for image in images if tables else ():
            steps = image.name.split("/")
            for depth in range(len(steps)):
                if (folder := "/".join(steps[:depth])) in below:
                    below[folder].append(image)
        for folder, inside in below.items():
            siblings = [name for name in tables if dirname(name) == folder]
            stems = {name: basename(name).rpartition(".")[0] for name in siblings}
            roles = self._roles(stems, tables)
            for name, stem in stems.items():
                if stem in roles or names.role_of(stem) is None:
                    yield self._join(name, tables[name], roles.get(stem), inside or images)

    def _roles(self, stems: dict[str, str], tables: dict[str, Table]) -> dict[str, Role]:
        """A table of labels outranks a bare list: train.csv may stand beside train_labels.csv."""
        roles: dict[str, Role] = {}
        for bare in (True, False):
            alike = [stem for name, stem in stems.items() if (not tables[name].columns) == bare]
            roles |= names.splits_among(alike, self.tree.path)
        return roles

    def _join(self, name: str, table: Table, role: Role | None, images: list[_Image]) -> _Listing:
        if role is not None:  # train.csv and test.csv may both list a 1.png
            own = [image for image in images if image.place.role == role]
            images = own or [image for image in images if image.place.role in (None, Role.TRAIN)]
        pairs = [
            (x, row)
            for x, rows in zip(images, table.rows_of([x.name for x in images]), strict=True)
            for row in rows
        ]
        claimed: dict[int, _Image] = {}
        for image, row in pairs:
            if (first := claimed.setdefault(row, image)) is not image:
                fault = InputError(
                    f"{table.where} lists {table.files[row]}, which could be {first.name} or {image.name}. "
                    "Write the folders too."
                )
                if image.label is None or self.chose_table:
                    raise fault
                pairs, claimed = [], {}
                break
        cells = {column: [values[row] for _, row in pairs] for column, values in table.columns.items()}
        absent = [cell for row, cell in enumerate(table.files) if row not in claimed]
        columns = Columns(table.where, cells, self.settings, table.headed)
        return _Listing(name, columns, [image for image, _ in pairs], role, images, absent)

    def _take_labels(self, listing: _Listing) -> None:
        from_folders = [image.place.label for image in listing.images]
        in_classes = not self.chose_table and any(label is not None for label in from_folders)
        if not listing.images or (in_classes and self.settings.layout is not None):
            return
        if (found := listing.columns.labels()) is None:
            if listing.columns.cells and listing.role != Role.TEST:
                self.faults.insert(0, listing.columns.unclear())
            if in_classes:
                self._doubt_folders(listing)
            return
        if in_classes:
            grouping = self.settings.groups and self.settings.groups.name == basename(listing.name)
            if not (grouping or found.column == "group" or same_division(found.labels, from_folders)):
                raise self._two_readings(listing)
            return
        if found.attributes and self.attributes not in ((), found.attributes):
            raise InputError(f"{listing.columns.where} has other attributes than the tables before it.")
        self.attributes = found.attributes or self.attributes
        for image, label in zip(listing.images, found.labels, strict=True):
            if image.labelled_in is not None and image.label != (label or None):
                self._contradicted(image, listing)
            image.label, image.labelled_in = label or None, listing.name
        self._check_named(listing)
        if not any(found.labels):
            self.faults.append(
                InputError(f"The column {found.column} of {listing.columns.where} is empty. Fill it in.")
            )
        self.used[listing.name] = [f"labels from {found.column}"]
        if listing.absent:
            count = f"{len(listing.absent):,} rows of {listing.columns.where} name no image that is here"
            self.listener(Notice(f"{count}: {some(listing.absent, 5)}."))

    def _doubt_folders(self, listing: _Listing) -> None:
        """For a table that lists images in class folders, and has no one column of labels."""
        columns, from_folders = listing.columns, [image.place.label for image in listing.images]
        rivals = columns.label_candidates()
        if any(same_division(columns.values(name), from_folders) for name in columns.cells):
            return
        if rivals:
            raise self._two_readings(listing)
        if columns.headed and columns.cells:
            self.listener(Notice(f"Folders give the classes. --label-column takes them from {listing.name}."))

    def _two_readings(self, listing: _Listing) -> InputError:
        levels = next(image.place.levels for image in listing.images if image.place.label is not None)
        layout = "/".join(levels)
        folders = sorted({str(image.place.label) for image in listing.candidates if image.place.label})
        return InputError(
            f"{self.tree.path} can be read in two ways. --layout {layout} takes {some(folders, 4)} as the "
            f"classes. --layout {layout.replace('class', 'any')} takes those in {listing.name}, and "
            f"--layout {layout.replace('class', 'site')} also makes each of those folders a client."
        )

    def _contradicted(self, image: _Image, listing: _Listing) -> None:
        if image.labelled_in == listing.name:
            raise InputError(f"{listing.columns.where} gives {image.name} two labels. Keep one row an image.")
        raise InputError(
            f"In {self.tree.path}, {image.labelled_in} and {listing.name} give {image.name} different "
            "labels. Choose one with --label-file."
        )

    def _check_named(self, listing: _Listing) -> None:
        """Two tables side by side, with nothing to say what either is for, may be two splits."""
        folder = dirname(listing.name)
        stems = [name.rpartition(".")[0] for name in (*self.used, listing.name) if dirname(name) == folder]
        placed = all(image.place.role is not None for image in listing.images)
        if not (
            placed or any(names.role_of(basename(x)) is not None for x in stems) or names.are_numbered(stems)
        ):
            raise InputError(
                f"In {self.tree.path}, {some(stems)} all give labels. If they are splits, call them train, "
                "val and test. Otherwise merge them, or choose one with --label-file."
            )

    def _drop_folder_labels(self, images: list[_Image]) -> None:
        """Folders still give the classes of a split that no table covers."""
        covered = {image.place.role for image in images if image.labelled_in is not None}
        if not covered:
            raise self.faults[0] if self.faults else InputError(f"{self.tree.path} has no table. {ADVICE}")
        for image in images:
            if image.place.role in covered:
                levels = tuple("any" if level == "class" else level for level in image.place.levels)
                image.place = replace(image.place, label=None, levels=levels)
                image.label = image.label if image.labelled_in else None

    def _take_the_rest(self, listing: _Listing) -> None:
        columns, images, gives = listing.columns, listing.images, []
        if not images:
            return
        for field_name, column in (("group", columns.group_column()), ("client", columns.client_column())):
            if column is not None:
                gives.append(f"{field_name}s from {column}")
                for image, value in zip(images, columns.names(column), strict=True):
                    setattr(image, field_name, value)
        stated = columns.roles()
        roles = [listing.role] * len(images) if stated is None else stated.tolist()
        for image, role in zip(images, roles, strict=True):
            if role is not None:
                self._place(image, role, listing.name)
        if stated is not None:
            gives.append(f"splits from {columns.split_columns()[0]}")
        elif listing.role is not None and any(image.place.role != listing.role for image in images):
            gives.append(f"{listing.role.name.lower()} split")
        if gives:
            self.used.setdefault(listing.name, []).extend(gives)

    def _place(self, image: _Image, role: int, table: str) -> None:
        """A table may take images out of the training folder, but not put any in."""
        if image.role not in (None, role) and (image.placed_in or image.role != Role.TRAIN):
            raise InputError(
                f"In {self.tree.path}, {table} and {image.placed_in or 'its folder'} put {image.name} in "
                "different splits. Keep each image in one."
            )
        image.role, image.placed_in = role, table

    def _name_the_unused(self, kept: list[_Image]) -> None:
        taken = {image.name for image in kept}.union(self.used)
        unused = [name for name in self.tree.stamps if name not in taken]
        for images, why in ((True, "neither examples nor in a split"), (False, "not images or labels")):
            if files := [name for name in unused if is_image(name) == images]:
                self.listener(Notice(f"Not used in {self.tree.path}, as {why}: {_summary(files)}."))

    def _parts(self, images: list[_Image]) -> Iterator[Part]:
        stores: dict[tuple[str, Role, bool], list[_Image]] = defaultdict(list)
        for image in images:
            stores[image.place.site or "", Role(image.role or 0), image.label is None].append(image)
        for (_, role, unlabelled), members in sorted(stores.items()):
            files = ImageFiles(self.tree, [image.name for image in members])
            if unlabelled:
                part = Part.without_labels(role, files, len(members), self._refusal(members[0]))
            elif self.attributes:
                rows = np.frombuffer(b"".join(map(self._attribute_row, members)), bool)
                part = Part(role, files, self.attributes, rows.reshape(len(members), -1))
            else:
                part = Part.of_names(role, files, [str(image.label) for image in members])
            groups, clients = np.array([(image.group, image.client) for image in members], object).T
            yield replace(part, groups=groups, clients=clients)

    def _attribute_row(self, image: _Image) -> bytes:
        """A split in which each image happens to have one attribute was read as classes."""
        if isinstance(image.label, bytes):
            return image.label
        if image.label not in self.attributes:
            raise InputError(
                f"In {self.tree.path}, {image.name} has a class where others have attributes. "
                "Give every image a row of the same ones."
            )
        return bytes(name == image.label for name in self.attributes)

    def _refusal(self, image: _Image) -> str:
        if self.faults:
            return str(self.faults[0])
        levels = image.place.levels
        hint = f" If its folder is a class, give --layout {'/'.join((*levels[:-1], 'class'))}."
        return f"The images in {self.tree.path}, such as {image.name}, are not in class folders. {ADVICE}" + (
            hint if levels[-1:] in (("any",), ("site",)) else ""
        )

    def _describe(self, images: list[_Image]) -> str:
        labelled = [image for image in images if image.label is not None] or images
        levels = Counter(image.place.levels for image in labelled).most_common(1)[0][0] if labelled else ()
        folders = f"{'/'.join(levels)} folders" if set(levels) - {"any"} else "image files"
        tables = [f"{name} ({', '.join(gives)})" for name, gives in self.used.items()]
        return f"{folders}, with {some(tables, 3)}" if tables else folders


def _exclude_unlisted(listing: _Listing) -> None:
    """Where a table lists the training images, no others join them, unless their own folder says train."""
    for image in listing.candidates:
        if image.role is None:
            image.role = OTHER_ROLE


def _summary(files: list[str]) -> str:
    """With a count in place of the names, for a folder that holds many."""
    folders = defaultdict(list)
    for name in files:
        folders[dirname(name) or "."].append(name)
    lists = (x if len(x) <= 5 else [f"{len(x):,} files like {x[0]}"] for x in folders.values())
    return some([entry for entries in lists for entry in entries])
