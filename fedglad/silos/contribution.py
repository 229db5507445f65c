"""The file that a site with no connection sends: its sums, and what a server must know to add them up."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, model_validator

from fedglad.config.data import Side
from fedglad.config.privacy import MAX_EPSILON, MIN_EPSILON
from fedglad.core.errors import InputError
from fedglad.core.files import check_format
from fedglad.core.records import DamagedRecord, Record, Tensors
from fedglad.data.classes import MAX_CLASSES
from fedglad.privacy.accounting import epsilon_of
from fedglad.privacy.mechanism import Mechanism
from fedglad.silos.protocol import BackboneId

FORMAT = 1
KIND: Literal["fedglad contribution"] = "fedglad contribution"
CHANNELS = 3
"""Even of grey images, or the file's shapes would tell whether one image had colour."""
LONGEST_NAME = 100


class Guarantee(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    epsilon: float = Field(ge=MIN_EPSILON, le=MAX_EPSILON)
    delta: float = Field(gt=0, lt=1)
    mechanisms: dict[str, Mechanism] = Field(min_length=1, max_length=100)

    @model_validator(mode="after")
    def _check_epsilon(self) -> Self:
        spent = self.mechanisms.values()
        if any(one.rate < 1 for one in spent) or epsilon_of(spent, self.delta) > self.epsilon:
            raise ValueError("its mechanisms do not give its ε")
        return self


class Header(BaseModel):
    model_config = ConfigDict(frozen=True)

    kind: Literal["fedglad contribution"] = KIND
    format: int = FORMAT
    site: str
    classes: list[str] = Field(min_length=1, max_length=MAX_CLASSES)
    withheld: list[NonNegativeInt]
    side: Side
    backbones: list[BackboneId] = Field(min_length=1, max_length=100)
    privacy: Guarantee | None
    origin: str | None = None
    """Shared by all files from one dataset, whatever they are called. It does not depend on the images."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        named = is_site_name(self.site) and len(set(self.classes)) == len(self.classes)
        if not named or any(k >= len(self.classes) for k in self.withheld):
            raise ValueError("its names or sizes are wrong")
        return self


@dataclass(frozen=True)
class Contribution:
    path: Path
    header: Header
    sums: Tensors

    def write(self) -> None:
        Record({"sums": self.sums}, self.header.model_dump(mode="json")).save(self.path)

    @staticmethod
    def read(path: Path) -> "Contribution":
        if not path.is_file():
            raise InputError(f"There is no file {path}. Give the files that `fedglad contribute` wrote.")
        try:
            record = Record.load(path)
        except DamagedRecord:
            raise damaged(path) from None
        if record.values.get("kind") != KIND or list(record.parts) != ["sums"]:
            raise damaged(path)
        check_format(path, record.values.get("format"), FORMAT)
        try:
            return Contribution(path, Header.model_validate(record.values), record.parts["sums"])
        except ValueError:
            raise damaged(path) from None


def is_site_name(name: str) -> bool:
    return bool(name.strip()) and len(name) <= LONGEST_NAME and name.isprintable()


def damaged(path: Path) -> InputError:
    return InputError(
        f"{path} is damaged, or is not from this release's `fedglad contribute`. Have its site send it again."
    )
