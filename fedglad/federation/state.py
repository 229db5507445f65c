"""What the server keeps from round to round."""

from dataclasses import dataclass, field
from typing import NamedTuple

from fedglad.federation.messages import Record, Tensors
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

    def record(self) -> Record:
        parts = {f"model/{label}": weights for label, weights in self.models.items()}
        for origin, images in self.pool.items():
            parts[f"pool/{origin.round}/{origin.client}"] = {"images": images.images, "labels": images.labels}
        return Record(parts | {"generator": self.generator}, {"models": list(self.models)})
