"""Train a network by a recipe."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedglad.config.sparsity import DENSE, Sparsity
from fedglad.core.compute import Compute
from fedglad.core.errors import RunError
from fedglad.core.meter import UNWATCHED, Meter
from fedglad.core.seeds import Seed
from fedglad.models.network import Network
from fedglad.models.sparse import Backward, pays
from fedglad.privacy.gradients import Criterion
from fedglad.privacy.sgd import DpSgd
from fedglad.training.augmentation import Augmentation
from fedglad.training.examples import Examples
from fedglad.training.frozen import cached_for
from fedglad.training.muon import Muon
from fedglad.training.private import Penalty, PrivateGradient
from fedglad.training.stopwatch import Stopwatch

Loss = Callable[[Tensor, Tensor, torch.Generator], Tensor]
"""A whole forward pass, for a network that is no classifier: from a batch's images, targets and draws."""


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Everything that decides a training, besides the network, the examples and the seed."""

    epochs: int
    batch_size: int
    optimizer: Literal["sgd", "adam", "muon"] = "sgd"
    """`adam` and `muon` decouple their weight decay, and take `momentum` as β₁."""
    lr: float
    momentum: float = 0.0
    beta2: float = 0.99
    weight_decay: float = 0.0
    warmup: float = 0.0
    """The fraction of the steps over which the rate rises from zero."""
    cosine: bool = False
    """Whether the rate falls to zero over the steps after the warm-up."""
    averaging: float = 0.0
    """The decay, per step, of a moving average of the weights that replaces them at the end."""
    augmentation: str = "none"
    flip: bool = False
    sparsity: Sparsity = DENSE
    earlier_epochs: int = 0
    planned_epochs: int | None = None
    """With `earlier_epochs`, where this training lies in a schedule of sparsity that spans several."""

    def steps(self, examples: int) -> int:
        return self.epochs * math.ceil(examples / self.batch_size)

    def rate(self, step: int, steps: int) -> float:
        rising = round(self.warmup * steps)
        if step < rising:
            return self.lr * (step + 1) / rising
        if not self.cosine:
            return self.lr
        return self.lr * (1 + math.cos(math.pi * (step - rising) / (steps - rising))) / 2

    def kept(self, step: int, steps: int) -> float:
        per_epoch = math.ceil(steps / self.epochs)
        step += self.earlier_epochs * per_epoch
        return self.sparsity.kept(step, per_epoch, self.planned_epochs or self.epochs)

    def mean_kept(self, examples: int) -> float:
        steps = self.steps(examples)
        return fmean(self.kept(step, steps) for step in range(steps))


class Trainer:
    """A network in training. The caller chooses each step's batch, rate and kept fraction.

    A classifier learns by `criterion` and `penalty`. Any other module needs a `loss`, which replaces both.
    """

    def __init__(
        self,
        network: nn.Module,
        examples: Examples,
        recipe: Recipe,
        compute: Compute,
        *,
        criterion: Criterion = F.cross_entropy,
        loss: Loss | None = None,
        penalty: Penalty | None = None,
        privacy: DpSgd | None = None,
        stopwatch: Stopwatch | None = None,
    ) -> None:
        self.network, self.compute, self.penalty = network.train(), compute, penalty
        self.examples = cached_for(network, examples, compute)
        self.criterion, self.loss, self.sparsity = criterion, loss, recipe.sparsity
        self.parameters: list[Tensor] = list(network.parameters())
        self.optimizer = make_optimizer(network, recipe)
        augmentation = recipe.augmentation if self.examples is examples else "none"
        self.augmentation = Augmentation.parse(augmentation, flip=recipe.flip)
        self.stopwatch = stopwatch or Stopwatch()
        self._private = None
        if privacy:
            if not isinstance(network, Network) or loss:
                raise ValueError("DP-SGD takes a classifier and a criterion, and no loss of one's own.")
            self.sparsity.check_private()
            step = (network, self.examples, self.augmentation, criterion, penalty, self.optimizer)
            self._private = PrivateGradient(*step, privacy, compute, self.stopwatch)

    def step(self, rows: Tensor, rate: float, draws: torch.Generator, keep: float = 1.0) -> Tensor | None:
        """Learn from these examples. It returns their loss, unless there are none or the loss is private."""
        loss = None
        if self._private:
            self._private.accumulate(rows, partial(self.backward, keep))
        elif len(rows):
            loss = self._accumulate(rows, draws, keep)
        self.optimizer.param_groups[0]["lr"] = rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.compute.stop_if_abandoned()
        return loss

    def backward(self, keep: float, draws: torch.Generator) -> Backward:
        """The recipe's kind of sparse backward pass, for one step."""
        if keep == 1 or not any(pays(keep, parameter) for parameter in self.parameters):
            return Backward()
        random = self.sparsity.sparse_channels == "random"
        seed = int(torch.randint(2**62, (), generator=draws)) if random else None
        return Backward(keep, seed, self.sparsity.sparse_weights_only)

    def check_finite(self, rate_flag: str) -> None:
        """Call it seldom: a non-finite weight never recovers, and a check at each step would stall a GPU."""
        if not is_finite(self.network):
            raise RunError(f"Training diverged: the loss is no longer finite. Lower {rate_flag}.")

    def _accumulate(self, rows: Tensor, draws: torch.Generator, keep: float) -> Tensor:
        with self.stopwatch.phase("data"):
            images, targets = self.examples.batch(rows)
            images = self.augmentation(images, draws)
        with self.stopwatch.phase("forward"), self.backward(keep, draws).recording():
            if self.loss:
                with self.compute.autocast():
                    loss = self.loss(images, targets, draws)
            else:
                loss = self._classify(images, targets, draws)
        with self.stopwatch.phase("backward"):
            loss.backward()
        return loss.detach()

    def _classify(self, images: Tensor, targets: Tensor, draws: torch.Generator) -> Tensor:
        assert isinstance(self.network, Network)
        with self.compute.autocast():
            logits = self.network(images, fused=True, generator=draws).float()
        loss = self.criterion(logits, targets, reduction="mean")
        return loss + self.penalty(self.network, logits, targets) if self.penalty else loss


class MovingAverage:
    """Of a network's weights. With a decay of 0, it is the weights themselves."""

    def __init__(self, network: nn.Module, decay: float) -> None:
        self._weights, self._decay = [parameter.detach() for parameter in network.parameters()], decay
        self._means = [weight.clone() for weight in self._weights] if decay else self._weights

    def update(self, step: int) -> None:
        if self._decay:  # early steps weigh more, or a short training would end near its random start
            torch._foreach_lerp_(self._means, self._weights, 1 - min(self._decay, (step + 1) / (step + 10)))

    def copy_to(self, network: nn.Module, member: int | None = None) -> None:
        """Of a stack's weights, `network` gets those of one `member`."""
        for parameter, mean in zip(network.parameters(), self._means, strict=True):
            parameter.detach().copy_(mean if member is None else mean[member])


def train(
    network: Network,
    examples: Examples,
    recipe: Recipe,
    seed: Seed,
    compute: Compute,
    *,
    rate_flag: str,
    penalty: Penalty | None = None,
    privacy: DpSgd | None = None,
    meter: Meter = UNWATCHED,
) -> None:
    """Train `network` in place. If it diverges, the error tells the user to lower `rate_flag`.

    With `privacy`, its lots replace the recipe's epochs and batches, and nothing is drawn from `seed`.
    """
    trainer = Trainer(network, examples, recipe, compute, penalty=penalty, privacy=privacy)
    average, draws = MovingAverage(network, recipe.averaging), seed.at("draws").generator()
    if privacy:
        steps, batches = privacy.mechanism.count, privacy.lots(len(examples))
    else:
        steps, batches = recipe.steps(len(examples)), shuffled_batches(len(examples), recipe.batch_size, seed)
    tick = meter.ticker(steps)

    for step, rows in enumerate(itertools.islice(batches, steps)):
        trainer.step(rows, recipe.rate(step, steps), draws, recipe.kept(step, steps))
        average.update(step)
        tick()

    average.copy_to(network)
    network.eval()
    trainer.check_finite(rate_flag)


def is_finite(network: nn.Module) -> bool:
    return bool(torch.stack([parameter.isfinite().all() for parameter in network.parameters()]).all())


def shuffled_batches(count: int, batch_size: int, seed: Seed) -> Iterator[Tensor]:
    """Shuffled epochs without end. An epoch's batches are of even size, so that none is a noisy remnant."""
    order = seed.at("order").generator()
    while True:
        yield from torch.randperm(count, generator=order).tensor_split(math.ceil(count / batch_size))


def make_optimizer(network: nn.Module, recipe: Recipe) -> torch.optim.Optimizer:
    parameters, betas = network.parameters(), (recipe.momentum, recipe.beta2)
    if recipe.optimizer == "muon":
        return Muon(network, recipe.lr, betas, recipe.weight_decay)
    if recipe.optimizer == "adam":
        return torch.optim.AdamW(parameters, recipe.lr, betas, weight_decay=recipe.weight_decay, fused=True)
    return torch.optim.SGD(
        parameters, recipe.lr, recipe.momentum, weight_decay=recipe.weight_decay, fused=True
    )
