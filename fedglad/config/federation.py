"""The method and its rounds, how the global model is trained, and where clients run."""

from pathlib import Path
from typing import Any, Literal

from fedglad.config.base import Section, option, plugin_options
from fedglad.config.conditions import CLIENT_SETS, DISTILS, TRAINS, chosen, read_by
from fedglad.config.data import AbsolutePath
from fedglad.config.names import METHODS

DSA = "color_crop_cutout_flip_scale_rotate"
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


class TrainingSettings(Section):
    heading = "Training"

    local_epochs: int = option(
        2,
        "Passes that a client makes over its data in a round.",
        aliases=("Iteration_g",),
        ge=0,
        needs=(TRAINS,),
    )
    lr_net: float = option(0.03, "The clients' learning rate, for SGD.", gt=0, needs=(TRAINS,))
    prior_shift: float = option(
        1.0,
        "How far a client corrects its loss for its own class imbalance (logit adjustment), from 0 to 1.",
        ge=0,
        le=1,
    )
    local_augmentation: str = option(
        "none", "Augmentation of the clients' training, written like --dsa-strategy.", needs=(TRAINS,)
    )
    momentum: float = option(0.9, "SGD's momentum, at clients and the server.", ge=0, lt=1)
    reg: float = option(1e-5, "Weight decay, at clients and the server.", ge=0)
    batch_train: int = option(50, "Batch size of all training.", ge=1)
    server_epochs: int = option(
        10,
        "Passes that the server makes over the synthetic images in a round.",
        aliases=("inner_loop",),
        ge=0,
        needs=(DISTILS,),
    )
    lr_server: float = option(0.002, "The server's learning rate, for SGD.", gt=0, needs=(DISTILS,))
    final_rate: float = option(
        0.3, "Both learning rates fall along a cosine to this share of their first values.", gt=0, le=1
    )
    dsa_strategy: str = option(
        "auto",
        f"Augmentation of synthetic images: any part of {DSA}_shift, or none. With auto, evaluation "
        "chooses on validation data.",
        needs=(DISTILS,),
    )

    @property
    def augmentation(self) -> str:
        """The families of --dsa-strategy, wherever nothing chooses."""
        return DSA if self.dsa_strategy.strip().lower() == "auto" else self.dsa_strategy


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
