"""What a source of features must offer. It alone knows which networks it draws."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from fedglad.config.distill import DistillSettings
from fedglad.core.compute import Compute
from fedglad.core.seeds import Seed
from fedglad.models.network import Network
from fedglad.training.examples import ImageSet


@dataclass
class Features(ABC):
    learns: ClassVar[bool] = False
    """Whether networks change after they are drawn, so that a measurement cannot be used twice."""

    settings: DistillSettings
    compute: Compute
    build: Callable[[Seed], Network]
    """A new network like the global model."""
    reference: Network | None
    """A trained model, once there is one."""

    @abstractmethod
    def draw(self, seed: Seed, position: float) -> Network:
        """A frozen network. `position`, from 0 to 1, spreads the draws of one fit."""

    def learn(self, pictures: ImageSet, seed: Seed) -> None:
        """If it `learns`, hear of the set after each step of its fit."""
