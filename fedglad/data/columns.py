"""Which of a table's columns give the label, the split, the group and the client."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal

import numpy as np

from fedglad.config.data import NO_COLUMN, SourceSettings
from fedglad.core.errors import InputError, printable, suggestion
from fedglad.data.classes import composed
from fedglad.data.names import role_of, splits_among, words
from fedglad.data.source import Part, Role, some
from fedglad.data.tables import NUMBER
from fedglad.events import Listener, Notice

_LABELS = {"label", "labels", "class", "classes", "category", "target", "diagnosis", "dx", "y", "finelabel"}
_LABELS |= {"species", "breed", "level", "grade", "finding", "disease", "pathology", "groundtruth", "truth"}
_GROUPS = ("patient", "subjectid", "caseid", "lesionid", "groupid")
_CLIENTS = ("client",)
_SPLITS = {"split", "partition", "usage"}
_PERHAPS_SPLITS = {"set", "subset", "dataset", "phase", "stage", "fold", "mode", "use"}
_FLAGS = {"1": True, "true": True, "0": False, "-1": False, "false": False}
_MISSING = {"", "nan", "na", "n/a", "null", "?"}
_MISSING |= {"#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"}  # a spreadsheet's errors
_WHOLE = re.compile(r"-?\d+(\.0+|,0{1,2}|([.,]\d+)?[eE][+-]\d\d)")

OTHER_ROLE = -1


@dataclass(frozen=True)
class Labels:
    column: str
    labels: Sequence[str | bytes]
    """For each row, a class's name, nothing if it has none, or a byte for each attribute."""
    attributes: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Columns:
    where: str
    cells: Mapping[str, Sequence[str]]
    settings: SourceSettings
    headed: bool = True

    def values(self, name: str) -> list[str]:
        """With whole numbers as such, however they were saved, and nothing for a missing value."""
        tidy = {cell: _tidy(cell) for cell in set(self.cells[name])}
        return list(map(tidy.__getitem__, self.cells[name]))

    def labels(self) -> Labels | None:
        """None unless it is clear where they are."""
        candidates, flagged = self.label_candidates(), self._flag_columns()
        if len(candidates) == 1 and not (
            len(flagged) > 2 and candidates[0] in flagged and self._is_one_hot(flagged)
        ):
            return Labels(candidates[0], self.names(candidates[0]))
        if len(flagged) > 1 and self._is_one_hot(flagged):
            return Labels("one-hot columns", [flagged[place] for place in self.rows(flagged).argmax(axis=1)])
        if len(flagged) > 1 and not candidates and (self.settings.label_column or flagged == self._free()):
            return Labels("columns of 0 and 1", [row.tobytes() for row in self.rows(flagged)], tuple(flagged))
        return None

    def label_candidates(self, by_name: bool = False) -> list[str]:
        """The columns that could hold the labels, of which there should be one."""
        if self.settings.label_column is not None:
            return self._called(self.settings.label_column)
        usual = _LABELS - {"y"} if "x" in map(_plain, self.cells) else _LABELS  # then y is a coordinate
        if obvious := [name for name in self.cells if _bare(name) in usual]:
            if all(same_division(self.values(obvious[0]), self.values(name)) for name in obvious[1:]):
                return [min(obvious, key=self._is_numeric)]  # names say more than numbers
            return [name for name in obvious if _plain(name) == "label"] or obvious
        free = [] if by_name else self._free()
        if not self.headed and len(free) > 1:  # as in Tiny-ImageNet, where a box follows the class
            free = [name for name in free if not self._is_numeric(name)]
        if self.headed and len(free) == 1 and len(set(self.cells[free[0]])) == len(self.cells[free[0]]):
            return []  # captions or numbers, of which each image has its own
        return free if len(free) == 1 else []

    def names(self, column: str) -> list[str]:
        """The values of a column of classes, groups or clients. A slip of spelling would make one more."""
        names, spellings = self.values(column), dict[str, str]()
        for name in dict.fromkeys(names):
            if (other := spellings.setdefault(_as_read(name), name)) != name:
                raise InputError(
                    f"In {self.where}, the column {column} has {other!r} and {name!r}. Spell each one way."
                )
        return names

    def _flag_columns(self) -> list[str]:
        if (given := self.settings.label_column) is not None:
            named = [self._called(name.strip()) for name in given.split(",")]
            return [name for (name,) in named] if all(named) else []
        free = self._free() if self.headed else []
        return [x for x in free if {_tidy(cell).lower() for cell in set(self.cells[x])} <= _FLAGS.keys()]

    def _is_one_hot(self, names: Sequence[str]) -> bool:
        return bool((self.rows(names).sum(axis=1) == 1).all())

    def rows(self, names: Sequence[str]) -> np.ndarray:
        return np.column_stack([self.flags(name) for name in names])

    def flags(self, name: str) -> np.ndarray:
        meanings = {cell: _FLAGS.get(_tidy(cell).lower()) for cell in set(self.cells[name])}
        if strange := sorted(cell for cell, meaning in meanings.items() if meaning is None):
            raise InputError(
                f"In {self.where}, the column {name} holds {strange[0][:40]!r}. Write 1 and 0, or 1 and -1. "
                "If the file was cut short, copy it again."
            )
        return np.fromiter(map(meanings.__getitem__, self.cells[name]), bool)

    def group_column(self) -> str | None:
        return self._chosen(self.settings.group_column, _GROUPS)

    def needed_group_column(self) -> str:
        """Of a table that is there to give groups."""
        given, others = self.settings.group_column, self._free() or list(self.cells)
        found = self._chosen(given, ("group", *_GROUPS))
        if found is None and (given is not None or len(others) != 1):
            raise InputError(
                f"Cannot tell which column of {self.where} holds the groups. "
                f"Give --group-column one of: {some(list(self.cells), 20) or 'it has only the images'}."
            )
        return found or others[0]

    def client_column(self) -> str | None:
        return self._chosen(self.settings.client_column, _CLIENTS)

    def split_columns(self) -> list[str]:
        found = []
        for name in self.cells:
            said, values = words(name), set(self.cells[name])
            asks = said[:1] == ("is",) and role_of(name) is not None
            roles = {role_of(value) for value in values} - {None} if len(values) < 10 else set()
            lists = len(roles) > (_bare(name) not in _PERHAPS_SPLITS)
            if asks or _bare(name) in _SPLITS or (lists and _bare(name) not in _LABELS):
                found.append(name)
        return found

    def roles(self) -> np.ndarray | None:
        """Each row's split, or OTHER_ROLE for one under a name that is none of ours."""
        if not (names := self.split_columns()):
            return None
        if asking := [name for name in names if words(name)[:1] == ("is",)]:
            asked = {role_of(name) or Role.TRAIN: self.flags(name) for name in asking}
            rest = next((role for role in (Role.TRAIN, Role.TEST) if role not in asked), OTHER_ROLE)
            return np.select(list(asked.values()), list(asked), rest)
        values = self.cells[names[0]]
        meanings = splits_among(sorted(set(values)), f"the column {names[0]} of {self.where}")
        if Role.TRAIN not in meanings.values() and meanings.keys() != set(values):
            raise InputError(
                f"In {self.where}, the column {names[0]} holds {some(sorted(set(values)), 4)}, and it is not "
                "clear which is training data. Write train, val and test there, or rename the column."
            )
        return np.array([meanings.get(value, OTHER_ROLE) for value in values])

    def divide(self, part: Part, listener: Listener) -> list[Part]:
        """A part whose images are these rows, with their groups and clients, in a part for each split."""
        group, client = self.group_column(), self.client_column()
        groups, clients = (np.array(self.names(x), object) if x else None for x in (group, client))
        part = replace(part, groups=groups, clients=clients)
        if (roles := self.roles()) is None:
            return [part]
        if part.role != Role.TRAIN and (roles != part.role).any():
            raise InputError(
                f"{self.where} is named as the {part.role.name.lower()} split, and its column "
                f"{self.split_columns()[0]} says otherwise. Rename the file or the column."
            )
        if (roles == OTHER_ROLE).any():
            unused = some(part.select(roles == OTHER_ROLE).names(), 3)
            listener(
                Notice(f"Not used, as {self.split_columns()[0]} puts them in none of the splits: {unused}.")
            )
        return [replace(part.select(roles == role), role=role) for role in Role if (roles == role).any()]

    def unclear(self) -> InputError:
        """For a table that has to give labels, and has no one column of them."""
        wanted, names = self.settings.label_column, self.label_candidates() or list(self.cells)
        if wanted is not None:
            problem = f"{self.where} has no column called {wanted!r}.{suggestion(wanted, names)}"
        else:
            problem = f"Cannot tell which column of {self.where} holds the classes."
            for name in names:
                strange = [cell for cell in self.cells[name] if _tidy(cell).lower() not in _FLAGS]
                if not any(self.cells[name]):
                    problem += f" {name} is empty."
                elif 0 < 10 * len(strange) < len(self.cells[name]):
                    problem += f" {name} would be a column of 0 and 1, but holds {strange[0][:40]!r}."
        return InputError(f"{problem} Give --label-column one of: {some(names, 20)}.")

    def _free(self) -> list[str]:
        taken = {self.group_column(), self.client_column(), *self.split_columns()}
        return [
            name for name in self.cells if name not in taken and _bare(name) not in ("index", "unnamed0", "")
        ]

    def _chosen(self, given: str | None, usual: Sequence[str]) -> str | None:
        if given is not None:
            return None if given.lower() == NO_COLUMN else next(iter(self._called(given)), None)
        others = (name for name in self.cells if name not in self._called(self.settings.label_column))
        found = {spelling: name for name in others for spelling in (_plain(name), _bare(name))}
        return next((found[spelling] for spelling in usual if spelling in found), None)

    def _called(self, wanted: str | None) -> list[str]:
        alike = [name for name in self.cells if wanted and _plain(name) == _plain(wanted)]
        return [name for name in alike if name == wanted] or alike[:1]

    def _is_numeric(self, name: str) -> bool:
        return all(NUMBER.fullmatch(cell) for cell in set(self.cells[name]) - {""})


def same_division(these: Sequence[object], those: Sequence[object]) -> bool:
    """Whether two lists of labels differ only in what they call the classes."""
    return len(set(zip(these, those, strict=True))) == len(set(these)) == len(set(those))


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _bare(name: str) -> str:
    """A heading without idle words: "class_name" and "ClassId" give class, but "class2" does not."""
    if any(map(str.isdigit, name)):
        return _plain(name)
    return "".join(word for word in words(name) if word not in ("id", "idx", "name", "no", "number", "code"))


def _as_read(name: str) -> str:
    """Without what a reader would overlook. The case of a lone letter counts, as in handwriting."""
    shown = " ".join(printable(unicodedata.normalize("NFKC", name), " ").split()).rstrip(".,;") or name
    return shown.casefold() if len(shown) > 1 else shown


def _tidy(cell: str) -> str:
    if _WHOLE.fullmatch(cell):
        return f"{Decimal(cell.replace(',', '.')).normalize():f}"
    return "" if cell.lower() in _MISSING else composed(cell)
