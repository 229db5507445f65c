"""What a run needs of an engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

from fedglad.core.meter import Meter
from fedglad.core.records import Record
from fedglad.events import Listener
from fedglad.federation.messages import Request
from fedglad.federation.validation import LeftOut

Answer = Record | LeftOut


class Engine(ABC):
    kind: ClassVar[str]
    processes = 1
    """How many share the evaluations."""

    @abstractmethod
    def exchange(self, request: Request, clients: list[int], meter: Meter) -> list[Answer]:
        """Carry a request to the clients. Returns each one's upload, or why there is none, in their order."""

    def name(self, client: int) -> str:
        """What messages call a client."""
        return f"client {client}"

    def score(self, models: Record, listener: Listener) -> dict[str, dict[str, Any]]:
        """Have distant sites score each part of `models` on their own test data.

        Returns every such site, with "held_out" and the scores that it sent, by the part's name.
        """
        return {}

    def evaluate(self, job: Record, here: Callable[[], Record]) -> Record:
        """The answer to an evaluation, from another process or from `here`."""
        return here()
