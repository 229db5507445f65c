"""What the round loop needs of an engine."""

from typing import Protocol

from fedglad.federation.messages import Request, Upload
from fedglad.meter import Meter


class Engine(Protocol):
    def exchange(self, request: Request, clients: list[int], meter: Meter) -> list[Upload]:
        """Carry a request to the clients, and return their uploads in the same order."""
