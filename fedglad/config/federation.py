"""The method and its rounds."""

from typing import Any, Literal

from pydantic import field_validator

from fedglad.config.base import Settings, option, plugin_options
from fedglad.config.names import METHODS


class FederationSettings(Settings):
    method: str = option("fedglad", f"One of {', '.join(METHODS.entries)}.", group="Federation")
    rounds: int = option(
        10, "Rounds of communication.", group="Federation", aliases=("round",), ge=1, le=99_999
    )
    frac: float = option(1.0, "The fraction of clients asked in a round.", group="Federation", gt=0, le=1)
    schedule_rounds: int | None = option(
        None,
        "The round that rates, sizes and --distil-every take as the last.  [default: --rounds]",
        group="Federation",
        ge=1,
        le=99_999,
    )
    server_momentum: float = option(
        0.5, "Momentum of the averaged weights, from round to round.", group="Federation", ge=0, lt=1
    )
    pool: Literal["last", "all"] = option(
        "last", "Which rounds' images the server keeps in its pool.", group="Federation"
    )
    mu: float = option(0.001, "FedProx's pull towards the global weights.", group="Federation", ge=0)
    label_weight: float = option(
        0.01, "FedAF's weight on the server's soft-label term.", group="Federation", ge=0
    )

    method_options: dict[str, Any] = plugin_options(METHODS, group="Plug-ins")

    @property
    def planned_rounds(self) -> int:
        """Rounds that --resume adds beyond these keep the final rates and sizes."""
        return self.schedule_rounds or self.rounds

    @field_validator("method")
    @classmethod
    def _known_method(cls, name: str) -> str:
        return METHODS.canonical(name)
