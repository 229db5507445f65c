"""What the server keeps from round to round."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from fedglad.core.records import Record, Tensors
from fedglad.training.examples import ImageSet

SERVER = -1
"""Stands for a client's number in the set that the server distils for itself."""


class Origin(NamedTuple):
    round: int
    client: int


@dataclass(frozen=True)
class ServerState:
    models: dict[str, Tensors]
    """The weights of each model that the server trains, by label. The first is the global model."""
    pool: dict[Origin, ImageSet] = field(default_factory=dict)
    generator: Tensors = field(default_factory=dict)
    """The generator's weights, if they are being learned."""
    latents: dict[Origin, Tensors] = field(default_factory=dict)
    """Of the pool's sets that the server fitted itself. Clients keep their own."""
    extra: Record = field(default_factory=Record)
    """Whatever else a method carries from round to round."""

    @property
    def weights(self) -> Tensors:
        return next(iter(self.models.values()))

    @property
    def origins(self) -> list[Origin]:
        """The parts of the run's synthetic set: the server's own if there is one, else the whole pool."""
        return sorted([origin for origin in self.pool if origin.client == SERVER] or self.pool)

    @property
    def images(self) -> ImageSet | None:
        return ImageSet.join([self.pool[origin] for origin in self.origins]) if self.pool else None

    @property
    def uploaded(self) -> ImageSet | None:
        """The pool without the server's own set."""
        sets = [self.pool[origin] for origin in sorted(self.pool) if origin.client != SERVER]
        return ImageSet.join(sets) if sets else None

    def record(self) -> Record:
        parts = {f"model/{label}": weights for label, weights in self.models.items()}
        for origin, images in self.pool.items():
            parts[f"pool/{origin.round}/{origin.client}"] = images.tensors()
        parts |= {f"latents/{origin.round}/{origin.client}": x for origin, x in self.latents.items()}
        own = Record(parts | {"generator": self.generator}, {"models": list(self.models)})
        return own | self.extra.under("extra")

    @staticmethod
    def of(record: Record, tiles: int, device: torch.device) -> "ServerState":
        """Latents stay mapped from the file, since they are read a chunk at a time."""
        placed = Record({part: x for part, x in record.parts.items() if not part.startswith("latents/")})
        parts = placed.to(device).parts
        return ServerState(
            {label: parts[f"model/{label}"] for label in record.values["models"]},
            {
                origin: ImageSet.of(tensors, tiles, device)
                for origin, tensors in _by_origin(parts, "pool").items()
            },
            parts["generator"],
            _by_origin(record.parts, "latents"),
            Record(parts, record.values).section("extra"),
        )


def _by_origin(parts: dict[str, Tensors], kind: str) -> dict[Origin, Tensors]:
    named = ((part.split("/"), tensors) for part, tensors in parts.items())
    return {Origin(*map(int, place)): tensors for (first, *place), tensors in named if first == kind}
