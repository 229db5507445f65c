"""Small networks leave a GPU idle, so those that are due one after another are trained as one stack."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, repeat

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fedglad.core.compute import Compute
from fedglad.core.devices import send
from fedglad.core.meter import Meter
from fedglad.core.seeds import Seed
from fedglad.models.network import Network
from fedglad.models.stack import Stack, stack_size
from fedglad.training.augmentation import Augmentation
from fedglad.training.examples import Examples
from fedglad.training.trainer import MovingAverage, Recipe, is_finite, make_optimizer, shuffled_batches


@dataclass(frozen=True)
class Training:
    """What `train` would be given."""

    architecture: str
    build: Callable[[], Network]
    examples: Examples
    recipe: Recipe
    seed: Seed
    logit_shift: Callable[[], Tensor] | None = None

    @property
    def steps(self) -> int:
        return self.recipe.steps(len(self.examples))

    def joins(self, other: "Training") -> bool:
        """Members of a stack share each step's learning rate."""
        same_rates = self.steps == other.steps or not (self.recipe.warmup or self.recipe.cosine)
        return (self.architecture, self.recipe) == (other.architecture, other.recipe) and same_rates


class Stacker:
    """Trainings in the order in which they will be asked for. Each takes along later ones that join it."""

    def __init__(self, trainings: Mapping[Hashable, Training], compute: Compute) -> None:
        self._due, self._compute, self._done = dict(trainings), compute, dict[Hashable, Network]()

    def take(self, key: Hashable, meter: Meter) -> Network | None:
        """The trained network. None leaves it to `train`, which also tells why one diverges."""
        if key in self._due:
            keys = list(self._due)
            first, self._due = self._due[key], {k: self._due[k] for k in keys[keys.index(key) + 1 :]}
            side = first.examples.batch(torch.tensor([0]))[0].shape[-1]
            room = stack_size(first.build(), first.recipe.batch_size * side**2) * first.recipe.sparsity.dense
            if others := [k for k, other in self._due.items() if other.joins(first)][: max(room - 1, 0)]:
                with suppress(torch.OutOfMemoryError):  # each may yet fit alone
                    networks = train_stack([first, *map(self._due.pop, others)], self._compute, meter)
                    self._done |= zip([key, *others], networks, strict=True)
        network = self._done.pop(key, None)
        return network if network and is_finite(network) else None


def train_stack(members: Sequence[Training], compute: Compute, meter: Meter) -> list[Network]:
    """The networks that `train` would give, to rounding: each has its own batches and draws."""
    recipe, networks = members[0].recipe, [member.build() for member in members]
    stack, steps = Stack(networks), max(member.steps for member in members)
    optimizer, average = make_optimizer(stack, recipe), MovingAverage(stack, recipe.averaging)
    shifts = [member.logit_shift() for member in members if member.logit_shift]
    shift = send(torch.stack(shifts)[:, None], compute.device) if shifts else 0
    feeds, tick = [_batches(member) for member in members], meter.ticker(steps)
    for step, batches in zip(range(steps), zip(*feeds, strict=True), strict=False):
        images, targets = (pad_sequence(list(x), batch_first=True) for x in zip(*batches, strict=True))
        sizes = torch.tensor([len(own) for own, _ in batches])[:, None]
        shares = send((torch.arange(images.shape[1]) < sizes) / sizes, compute.device)
        with compute.autocast():
            logits = stack(images).float() + shift
        losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(0, 1), reduction="none")
        (losses @ shares.flatten()).backward()
        optimizer.param_groups[0]["lr"] = recipe.rate(step, steps)
        optimizer.step()
        optimizer.zero_grad()
        average.update(step)
        for place, member in enumerate(members):
            if member.steps == step + 1:
                average.copy_to(networks[place], place)
        tick()
        compute.stop_if_abandoned()
    return [network.eval() for network in networks]


def _batches(member: Training) -> Iterator[tuple[Tensor, Tensor]]:
    """Without end: a member that has finished idles on its last batch."""
    recipe, draws = member.recipe, member.seed.at("draws").generator()
    augmentation = Augmentation.parse(recipe.augmentation, flip=recipe.flip)
    for rows in islice(shuffled_batches(len(member.examples), recipe.batch_size, member.seed), member.steps):
        images, targets = member.examples.batch(rows)
        yield (batch := (augmentation(images, draws), targets))
    yield from repeat(batch)
