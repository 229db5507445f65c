"""What readers rely on in a run's files, checked on reading so that later errors are known to be bugs."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
from pydantic import BaseModel, NonNegativeInt, TypeAdapter, ValidationError

from fedglad.core.errors import InputError

Content = TypeVar("Content")

UNPACKING_ERRORS = (LookupError, TypeError, ValueError, AttributeError, RuntimeError)
"""What taking another run's checkpoint apart can raise. Catch them around that alone."""


class _Data(BaseModel):
    name: str
    classes: list[str]
    mean: list[float]
    std: list[float]
    preprocessing: str


class _Set(BaseModel):
    best_round: int
    tiles: int
    clamped: bool
    rounds: list[int] = []
    """progress.json lacks this and those that follow."""
    chosen_by: str | None = None
    soft_labels: bool = False


class _Privacy(BaseModel):
    epsilon: float | None
    delta: float
    clients: list[dict[str, Any]]


class _Score(BaseModel):
    mean: float
    std: float | None
    runs: int


class _Evaluation(BaseModel):
    synthetic: _Score
    recipe: dict[str, Any]


class Summary(BaseModel):
    """The summary.json of a distillation, or the progress.json of one that stopped."""

    versions: dict[str, str]
    method: str
    rounds: int
    data: _Data
    privacy: _Privacy | None
    synthetic_images: int
    synthetic_set: _Set | None
    evaluation: dict[str, _Evaluation]


class FinishedSummary(Summary):
    backend: str
    global_model: str
    global_accuracy: float | None
    server_models: dict[str, float | None]
    upload_bytes: int


class TrainingSummary(BaseModel):
    data: dict[str, Any]
    privacy: dict[str, Any] | None


class RoundEvent(BaseModel):
    round: int
    accuracy: dict[str, dict[str, Any]]
    upload_bytes: int


class Partition(BaseModel):
    class_counts: list[list[NonNegativeInt]]


def checked(content: Content, schema: Any, path: Path) -> Content:
    """`content`, which was read from `path`, if it has the form of `schema`."""
    try:
        TypeAdapter(schema).validate_python(content, strict=True)
    except ValidationError as error:
        place = ".".join(map(str, error.errors()[0]["loc"]))
        raise InputError(
            f"{path} is damaged: {place} is missing or wrong. Restore it, or make it again."
        ) from None
    return content


def mismatch(path: Path) -> InputError:
    return InputError(f"The files of {path} do not fit together. Restore them, or make them again.")


@contextmanager
def fitting_together(path: Path, *symptoms: type[Exception]) -> Iterator[None]:
    """Blame the files of `path` for these errors. The block should do nothing but unpack what was read."""
    try:
        yield
    except (InputError, torch.OutOfMemoryError):
        raise
    except symptoms as error:
        raise mismatch(path) from error
