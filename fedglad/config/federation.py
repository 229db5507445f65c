"""The method and its rounds."""

from typing import Any, Literal

from fedglad.config.base import Section, option, plugin_options
from fedglad.config.conditions import CLIENT_SETS, DISTILS, TRAINS, read_by
from fedglad.config.names import METHODS

_METHODS = ", ".join(METHODS.entries)


class FederationSettings(Section):
    heading = "Federation"

    method: str = option(
        "fedglad", f"What clients send, and what the server does with it: {_METHODS}.", names=METHODS
    )
    rounds: int = option(10, "Rounds of communication.", aliases=("round",), ge=1, le=99_999)
    frac: float = option(1.0, "The fraction of clients asked in a round.", gt=0, le=1)
    schedule_rounds: int | None = option(
        None,
        "Plan the learning rates and --distil-every for this many rounds, to stop early and resume later."
        "  [default: --rounds]",
        ge=1,
        le=99_999,
    )
    server_momentum: float = option(
        0.5,
        "The share of its last step that the server adds to each round's average.",
        ge=0,
        lt=1,
        needs=(TRAINS,),
    )
    pool: Literal["last", "all"] = option(
        "last",
        "Whether the server keeps the clients' images of the last round, or of all.",
        needs=(DISTILS, CLIENT_SETS),
    )
    mu: float = option(
        0.001,
        "FedProx's weight on the distance from the global weights.",
        ge=0,
        needs=(read_by("method", "fedprox"),),
    )

    method_options: dict[str, Any] = plugin_options(METHODS)

    @property
    def planned_rounds(self) -> int:
        """Rounds that --resume adds beyond these keep the final rates and sizes."""
        return self.schedule_rounds or self.rounds
