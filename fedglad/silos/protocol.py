"""What the server and a silo say to each other. Neither trusts the other's words."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat

from fedglad.config.base import leaf_types
from fedglad.config.data import DataSettings
from fedglad.config.distill import DistillSettings
from fedglad.config.silo import MOST_EXAMPLES, RUN_SETTINGS
from fedglad.core import errors
from fedglad.core.records import Record

VERSION = 1
LONGEST_TEXT = 400

SHARED_SETTINGS = frozenset(
    name
    for name, field in DistillSettings.fields().items()
    if Path not in leaf_types(field.annotation) and not field.exclude
) - {*DataSettings.fields(), *RUN_SETTINGS, "engine", "jobs", "tensorboard", "force_save", "eval_mode"}
"""The server decides these. None names a file or a device."""

Size = Annotated[int, Field(ge=1, le=MOST_EXAMPLES)]


class _Message(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False)


class BackboneId(_Message):
    """A silo finds the backbone among its own by the digest. The label is only for messages."""

    label: str
    digest: str


class Terms(_Message):
    """A run, as a silo needs to know it. Every message repeats them, so a silo can restart at any time."""

    run: str = Field(pattern="^[0-9a-f]{32}$")
    settings: dict[str, Any]
    generator: str
    """Its name, or its file's digest."""
    backbones: list[BackboneId] = []
    data: str
    classes: list[str] = Field(min_length=2, max_length=100_000)
    side: int
    mean: list[float] = Field(min_length=1, max_length=3)
    """For each channel."""
    std: list[PositiveFloat] = Field(min_length=1, max_length=3)
    flip: bool
    generator_classes: list[NonNegativeInt] | None
    sizes: list[Size] = []
    """Of every silo in the run. An invitation has none yet."""
    client: NonNegativeInt = 0

    def record(self) -> Record:
        return Record(values={"protocol": VERSION, "terms": self.model_dump()})


class Accuracies(_Message):
    accuracy: float = Field(ge=0, le=1)
    balanced_accuracy: float = Field(ge=0, le=1)


class Reply(_Message):
    """It comes with an upload, if one was asked for and there is no `absence`."""

    examples: Size | None = None
    absence: str | None = None
    spent: dict[str, NonNegativeInt] = {}
    """The releases of each mechanism that the silo's ledger has charged to this run."""
    scores: dict[Literal["global", "synthetic", "alone"], Accuracies] = {}
    """On the silo's own test data. A private run gets none."""

    def record(self) -> Record:
        return Record(values={"reply": self.model_dump()})


def printable(text: str) -> str:
    """The other party's text, shortened and made safe for a terminal."""
    return errors.printable(text[:LONGEST_TEXT])
