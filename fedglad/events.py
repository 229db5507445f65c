"""What the library says while it works. It prints nothing itself: listeners do."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

__all__ = ["Measurement", "Notice", "Progress"]


@dataclass(frozen=True)
class Notice:
    """Something that the user should know."""

    text: str


@dataclass(frozen=True)
class Progress:
    """A task has done `done` units of `total`, which is None if unknown. It ends when they are equal."""

    task: str
    done: float
    total: float | None
    unit: str = "step"


@dataclass(frozen=True)
class Measurement:
    """Figures to keep, as plain JSON values."""

    name: str
    values: dict[str, Any] = field(default_factory=dict)


Event = Notice | Progress | Measurement
Listener = Callable[[Event], None]


def ignore(event: Event) -> None:
    """The listener that does nothing."""
