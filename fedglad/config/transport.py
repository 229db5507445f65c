"""Where clients run, and what happens when they fail."""

from pathlib import Path
from typing import Literal

from fedglad.config.base import Section, option
from fedglad.config.conditions import chosen
from fedglad.config.data import AbsolutePath


class TransportSettings(Section):
    heading = "Engine"

    engine: Literal["auto", "local", "torchrun", "flower"] = option(
        "auto",
        "Where clients run: in this process, in torchrun's, or at real sites through Flower. auto is "
        "torchrun under torchrun, else local.",
    )
    keys: Path | None = option(
        None,
        "The server's folder from `fedglad silo keys`.",
        metavar="DIR",
        needs=(chosen("engine", "flower"),),
    )
    contributions: tuple[AbsolutePath, ...] = option(
        (),
        "Files from `fedglad contribute`, one for each site, in place of training data. --data-path is then "
        "the test data, if there is any.",
        metavar="FILE...",
    )
    quorum: float = option(
        0.5, "The fraction of the clients asked that must answer, or the run stops.", gt=0, le=1
    )
    deadline: float | None = option(
        None,
        "Leave out a client that takes longer than this to answer.  [default: by the others' times]",
        metavar="SECONDS",
        gt=0,
        le=1e7,
    )
    max_upload: float = option(
        2000.0, "Leave out a client whose upload is larger.", metavar="MB", gt=0, le=1e9
    )
