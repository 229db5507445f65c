"""Train a classifier by a recipe."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from fedglad.compute import Compute
from fedglad.errors import RunError
from fedglad.meter import UNWATCHED, Meter
from fedglad.models.network import Network
from fedglad.seeds import Seed
from fedglad.training.augmentation import Augmentation
from fedglad.training.examples import Examples

Penalty = Callable[[Network, Tensor, Tensor], Tensor]
"""A term added to the loss, from the network, a batch's logits and its targets."""


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Everything that decides a training, besides the network, the examples and the seed."""

    epochs: int
    batch_size: int
    optimizer: Literal["sgd", "adam"] = "sgd"
    """`adam` decouples its weight decay, and takes `momentum` as β₁."""
    lr: float
    momentum: float = 0.0
    weight_decay: float = 0.0
    warmup: float = 0.0
    """The fraction of the steps over which the rate rises from zero."""
    cosine: bool = False
    """Whether the rate falls to zero over the steps after the warm-up."""
    averaging: float = 0.0
    """The decay, per step, of a moving average of the weights that replaces them at the end."""
    augmentation: str = "none"
    flip: bool = False

    def steps(self, examples: int) -> int:
        return self.epochs * math.ceil(examples / self.batch_size)

    def rate(self, step: int, steps: int) -> float:
        rising = round(self.warmup * steps)
        if step < rising:
            return self.lr * (step + 1) / rising
        if not self.cosine:
            return self.lr
        return self.lr * (1 + math.cos(math.pi * (step - rising) / (steps - rising))) / 2


def train(
    network: Network,
    examples: Examples,
    recipe: Recipe,
    seed: Seed,
    compute: Compute,
    *,
    rate_flag: str,
    penalty: Penalty | None = None,
    meter: Meter = UNWATCHED,
) -> None:
    """Train `network` in place. If it diverges, the error tells the user to lower `rate_flag`."""
    parameters: list[Tensor] = list(network.train().parameters())
    optimizer = _optimizer(parameters, recipe)
    average = [parameter.detach().clone() for parameter in parameters if recipe.averaging]
    augmentation = Augmentation.parse(recipe.augmentation, flip=recipe.flip)
    draws, steps = seed.at("draws").generator(), recipe.steps(len(examples))
    batches = shuffled_batches(len(examples), recipe.batch_size, seed)
    tick = meter.ticker(steps)

    for step, rows in enumerate(itertools.islice(batches, steps)):
        images, targets = examples.batch(rows)
        images = augmentation(images, draws)
        with compute.autocast():
            logits = network(images, fused=True, generator=draws).float()
        loss = F.cross_entropy(logits, targets)
        if penalty:
            loss = loss + penalty(network, logits, targets)
        loss.backward()
        optimizer.param_groups[0]["lr"] = recipe.rate(step, steps)
        optimizer.step()
        optimizer.zero_grad()
        if average:
            # Early steps weigh more, or a short training would end near its random start.
            decay = min(recipe.averaging, (step + 1) / (step + 10))
            torch._foreach_lerp_(average, [parameter.detach() for parameter in parameters], 1 - decay)
        tick()
        compute.stop_if_abandoned()

    for parameter, averaged in zip(parameters, average, strict=False):
        parameter.detach().copy_(averaged)
    network.eval()
    # One check at the end: a non-finite weight never recovers, and a check per step would stall a GPU.
    if not torch.stack([parameter.isfinite().all() for parameter in parameters]).all():
        raise RunError(f"Training diverged: the loss is no longer finite. Lower {rate_flag}.")


def shuffled_batches(count: int, batch_size: int, seed: Seed) -> Iterator[Tensor]:
    """Shuffled epochs without end. An epoch's batches are of even size, so that none is a noisy remnant."""
    order = seed.at("order").generator()
    while True:
        yield from torch.randperm(count, generator=order).tensor_split(math.ceil(count / batch_size))


def _optimizer(parameters: list[Tensor], recipe: Recipe) -> torch.optim.Optimizer:
    if recipe.optimizer == "adam":
        betas = (recipe.momentum, 0.99)
        return torch.optim.AdamW(parameters, recipe.lr, betas, weight_decay=recipe.weight_decay, fused=True)
    return torch.optim.SGD(
        parameters, recipe.lr, recipe.momentum, weight_decay=recipe.weight_decay, fused=True
    )
