"""The method, its rounds, and how clients and the server train."""

import math
from typing import Literal, Self

from pydantic import field_validator, model_validator

from fedglad.config.base import Settings, option
from fedglad.config.names import METHODS
from fedglad.models.names import MODELS, ModelSpec

Norm = Literal["instance", "batch", "layer", "group", "none"]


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

    model: str = option(
        "ConvNet",
        f"The global and matching model: {', '.join(MODELS.entries)} or torchvision's.",
        group="Training",
    )
    width: int | None = option(
        None, "Its width.  [default: 32 for ConvNet, else the published size]", group="Training"
    )
    depth: int | None = option(None, "Its depth.  [default: 3 for ConvNet at 32 px]", group="Training")
    norm: Norm = option("instance", "Normalisation in every network.", group="Training")
    local_epochs: int = option(
        2, "A client's epochs in a round.", group="Training", aliases=("Iteration_g",), ge=0
    )
    lr_net: float = option(0.03, "A client's SGD rate.", group="Training", gt=0)
    prior_shift: float = option(
        1.0,
        "The share of its own class imbalance that a client keeps out of its update.",
        group="Training",
        ge=0,
        le=1,
    )
    local_augmentation: str = option(
        "none", "A client's augmentation, as in --dsa-strategy.", group="Training"
    )
    momentum: float = option(0.9, "Momentum of clients and the server.", group="Training", ge=0, lt=1)
    reg: float = option(1e-5, "Weight decay of clients and the server.", group="Training", ge=0)
    batch_train: int = option(50, "Batch size of all training.", group="Training", ge=1)
    server_epochs: int = option(
        10, "The server's epochs on the pool in a round.", group="Training", aliases=("inner_loop",), ge=0
    )
    lr_server: float = option(0.002, "The server's SGD rate.", group="Training", gt=0)
    final_rate: float = option(
        0.3, "Both rates fall along a cosine to this share of themselves.", group="Training", gt=0, le=1
    )

    @property
    def planned_rounds(self) -> int:
        """Rounds that --resume adds beyond these keep the final rates and sizes."""
        return self.schedule_rounds or self.rounds

    def rate_scale(self, number: int) -> float:
        progress = min((number - 1) / max(self.planned_rounds - 1, 1), 1)
        return self.final_rate + (1 - self.final_rate) * (1 + math.cos(math.pi * progress)) / 2

    @field_validator("method")
    @classmethod
    def _known_method(cls, name: str) -> str:
        return METHODS.canonical(name)

    @model_validator(mode="after")
    def _check_model(self) -> Self:
        self.model_spec(32)
        return self

    def model_spec(self, side: int) -> ModelSpec:
        """The global model for images of `side` pixels. ConvNet gains a block with each doubling."""
        named = ModelSpec.parse(self.model)
        width = named.width if self.width is None else self.width
        depth = named.depth if self.depth is None else self.depth
        if named.name == "ConvNet":
            width = 32 if width is None else width
            depth = side.bit_length() - 3 if depth is None else depth
        return ModelSpec(named.name, width, depth, self.norm)
