"""A pool of networks that train on the set while it is fitted (FRePo; Zhou, Nezhadarya and Ba, 2022)."""

from dataclasses import dataclass, field

import torch

from fedglad.core.seeds import Seed
from fedglad.distillation.features.drawn import Blended
from fedglad.models.network import Network, without_norms
from fedglad.training.examples import ImageSet
from fedglad.training.trainer import Recipe, Trainer

POOL = 10
LIFETIME = 100
"""The lessons after which a network is replaced. Those of the first pool are replaced at even intervals."""
WITHOUT_NORMS = 5
"""This member has none. They hide brightness and contrast, which would drift and mislead other networks."""
LESSON_STEPS = 2
LESSON = Recipe(epochs=1, batch_size=50, optimizer="muon", lr=0.003, momentum=0.9, augmentation="shift")
"""Muon also learns faint patterns within a lifetime, so the set is fitted against those too."""


@dataclass
class _Member:
    network: Network
    steps_left: int
    trainer: Trainer | None = None


@dataclass
class Trained(Blended):
    """Each starts as a blend, and so knows real images, and then finds the set's shortcuts as a user's would.

    They are drawn in turn, and one has a lesson after each step of the set.
    """

    learns = True

    _pool: list[_Member] = field(default_factory=list, init=False)
    _drawn: int = field(default=0, init=False)
    _taught: int = field(default=0, init=False)

    def draw(self, seed: Seed, position: float) -> Network:
        place, self._drawn = self._drawn % POOL, self._drawn + 1
        if place == len(self._pool):
            self._pool.append(self._new(seed, place, LIFETIME * (place + 1) // POOL))
        elif self._pool[place].steps_left <= 0:
            self._pool[place] = self._new(seed, place, LIFETIME)
        return self._pool[place].network

    def learn(self, pictures: ImageSet, seed: Seed) -> None:
        if not self._pool:
            return
        member, self._taught = self._pool[self._taught % len(self._pool)], self._taught + 1
        network, draws = member.network.train().requires_grad_(True), seed.generator()
        member.trainer = member.trainer or Trainer(network, pictures, LESSON, self.compute)
        member.trainer.examples = pictures
        for _ in range(LESSON_STEPS):
            rows = torch.randperm(len(pictures), generator=draws)[: LESSON.batch_size]
            member.trainer.step(rows, LESSON.lr, draws)
        member.steps_left -= 1
        network.eval().requires_grad_(False)

    def _new(self, seed: Seed, place: int, steps: int) -> _Member:
        network = super().draw(seed, float(torch.rand((), generator=seed.at("share").generator())))
        return _Member(without_norms(network) if place == WITHOUT_NORMS else network, steps)
