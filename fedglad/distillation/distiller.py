"""Start a set's latents, and fit them to an objective."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedglad.config.distill import DistillSettings
from fedglad.config.names import OBJECTIVES
from fedglad.core.errors import RunError
from fedglad.core.meter import UNWATCHED, Meter
from fedglad.core.seeds import Seed
from fedglad.distillation.latents import MOMENTUM, LatentOptimizer, gather
from fedglad.distillation.objectives.base import Objective, Problem
from fedglad.distillation.spaces.base import Latents
from fedglad.distillation.split_backward import Renderer, Target
from fedglad.training.examples import ImageSet
from fedglad.training.tiles import pack_tiles

CHECK_EVERY = 25
"""Steps between looks at the loss, each of which waits for a GPU."""

Amend = Callable[[Problem, Target], Target] | None
"""Adds a method's own terms to each target."""


def random_latents(renderer: Renderer, labels: Tensor, seed: Seed) -> Latents:
    seeds = [seed.at(row) for row in range(len(labels))]
    return gather(
        len(labels), renderer.chunk_size, lambda rows: renderer.space.start(labels[rows], seeds[rows])
    )


def start_latents(
    problem: Problem, renderer: Renderer, meter: Meter = UNWATCHED, members: int | None = None
) -> Latents:
    """The latents before the first step, as `--pix-init` asks. A cluster's mean is of `members` at most."""
    settings, seed = problem.settings, problem.seed.at("start")
    if settings.prior.pix_init == "noise":
        return random_latents(renderer, problem.image_labels, seed)
    if settings.prior.pix_init == "real":
        pictures = problem.data.reveal(problem.pictures_per_class, seed)
    else:
        pairing = problem.by_group
        pictures = problem.data.mean_images(pairing.cells, members, seed.at("members"))
        pictures = pictures[pairing.owners]
    images = pack_tiles(pictures, settings.synthesis.tiles)
    return encoded(images, problem.image_labels, renderer, settings, seed, meter)


def encoded(
    images: Tensor, labels: Tensor, renderer: Renderer, settings: DistillSettings, seed: Seed, meter: Meter
) -> Latents:
    """Latents that render these images, as nearly as the space allows."""
    space, steps = renderer.space, settings.prior.start_steps
    if (latents := space.encode(images)) is not None:
        return latents
    latents = random_latents(renderer, labels, seed)
    encoder, rates = space.encoder()
    optimizer = LatentOptimizer(latents, rates or space.rates(settings), "adam")
    tick, target = meter.ticker(steps), Reconstruction(images)
    for step in range(steps):
        optimizer.begin_step(min(1, 2 * (1 - step / steps)))
        replace(renderer, space=encoder, tiles=1).backward(
            latents, target, lambda rows, gradients: optimizer.update(rows, space.precondition(gradients))
        )
        tick()
        space.compute.stop_if_abandoned()
    return latents


class Fit:
    """Steps latents in place. A decoder whose weights take gradients is trained as well."""

    def __init__(self, problem: Problem, renderer: Renderer, latents: Latents, amend: Amend = None) -> None:
        self.problem, self.renderer, self.latents, self._amend = problem, renderer, latents, amend
        settings = problem.settings
        self.objective: Objective = OBJECTIVES.load(settings.fitting.objective)(
            problem, **settings.fitting.objective_options
        )
        self._optimizer = LatentOptimizer(
            latents, renderer.space.rates(settings), settings.fitting.latent_optimizer
        )
        self._decoder_optimizer = self._for_decoder()

    def run(self, meter: Meter = UNWATCHED) -> None:
        for _ in self.steps(meter):
            pass

    def steps(self, meter: Meter = UNWATCHED) -> Iterator[int]:
        """Take the steps, and yield how many are done after each."""
        problem, settings, objective = self.problem, self.problem.settings, self.objective
        steps, tick = settings.fitting.iterations, meter.ticker(settings.fitting.iterations)
        distinct = steps if objective.federated else min(settings.fitting.targets or steps, steps)

        @functools.lru_cache(maxsize=distinct if distinct < steps else 0)
        def target(index: int) -> Target:
            measured = objective.measure(problem.seed.at("target", index), (index + 0.5) / distinct)
            return self._amend(problem, measured) if self._amend else measured

        watches = objective.federated or problem.networks.learns
        labels = problem.image_labels.repeat_interleave(settings.synthesis.tiles)
        if objective.federated:
            objective.see(self.renderer.pictures(self.latents))
        for step in range(steps):
            rate_scale = 1 if settings.fitting.latent_optimizer == "sgd" else 1 - step / steps
            self._optimizer.begin_step(rate_scale)
            watched = _Watched(target(step % distinct))
            loss = self.renderer.backward(self.latents, watched if watches else watched.target, self._update)
            objective.after_step()
            if watches:
                objective.see(pictures := torch.cat(watched.seen))
                problem.networks.learn(ImageSet(pictures, labels), problem.seed.at("lesson", step))
            if self._decoder_optimizer:
                self._decoder_optimizer.param_groups[0]["lr"] = settings.fitting.lr_g * rate_scale
                self._decoder_optimizer.step()
                self._decoder_optimizer.zero_grad()
            if step % CHECK_EVERY == CHECK_EVERY - 1 or step == steps - 1:
                require_finite(loss, problem)
            tick()
            problem.compute.stop_if_abandoned()
            yield step + 1

    def _update(self, rows: slice, gradients: Latents) -> None:
        adaptive = self._optimizer.method != "sgd"
        self._optimizer.update(rows, self.renderer.space.precondition(gradients) if adaptive else gradients)

    def _for_decoder(self) -> torch.optim.Optimizer | None:
        decoder, settings = self.renderer.space.decoder, self.problem.settings
        weights = [weight for weight in decoder.parameters() if weight.requires_grad] if decoder else []
        if not weights:
            return None
        for weight in weights:
            weight.grad = None  # left by fitting the start
        if settings.fitting.latent_optimizer == "novograd":
            return torch.optim.Adam(weights, settings.fitting.lr_g, fused=True)
        return torch.optim.SGD(weights, settings.fitting.lr_g, MOMENTUM)


def require_finite(values: Tensor, problem: Problem) -> None:
    if values.isfinite().all():
        return
    settings = problem.settings
    flags = ["--lr-img"]
    flags += ["--lr-w"] * (settings.prior.layer is not None and settings.prior.layer >= 0)
    flags += ["--lr-g"] * settings.prior.learns_generator
    flags += OBJECTIVES.load(settings.fitting.objective).rate_flags
    raise RunError(f"Distillation diverged: the loss is no longer finite. Lower {' or '.join(flags)}.")


class _Watched:
    """A target that keeps the pictures that it scores, so that nothing need render them again."""

    def __init__(self, target: Target) -> None:
        self.target, self.terms = target, target.terms
        self.seen: list[Tensor] = []

    def score(self, pictures: Tensor, rows: slice) -> Tensor:
        self.seen.append(pictures.detach())
        return self.target.score(pictures, rows)


@dataclass(frozen=True)
class Reconstruction:
    """The target of reproducing given images."""

    images: Tensor

    @property
    def terms(self) -> list[int]:
        return [1] * len(self.images)

    def score(self, pictures: Tensor, rows: slice) -> Tensor:
        return (pictures - self.images[rows]).square().sum()
