"""Start a set's latents, and fit them to an objective."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedglad.config.names import OBJECTIVES
from fedglad.distillation.latents import MOMENTUM, LatentOptimizer, gather
from fedglad.distillation.objectives.base import Objective, Problem
from fedglad.distillation.spaces import GeneratorSpace, Latents
from fedglad.distillation.split_backward import Renderer, Target
from fedglad.errors import RunError
from fedglad.meter import UNWATCHED, Meter
from fedglad.seeds import Seed
from fedglad.training.tiles import pack_tiles

START_RATES = {"f": 0.8, "w": 0.05}
START_RATES_WITHOUT_F = {"w": 0.15}
CHECK_EVERY = 25
"""Steps between looks at the loss, each of which waits for a GPU."""


def random_latents(renderer: Renderer, labels: Tensor, seed: Seed) -> Latents:
    seeds = [seed.at(row) for row in range(len(labels))]
    return gather(
        len(labels), renderer.chunk_size, lambda rows: renderer.space.start(labels[rows], seeds[rows])
    )


def start_latents(problem: Problem, renderer: Renderer, meter: Meter = UNWATCHED) -> Latents:
    """The latents before the objective's first step, as `--pix-init` asks."""
    settings, seed = problem.settings, problem.seed.at("start")
    if settings.pix_init == "noise":
        return random_latents(renderer, problem.image_labels, seed)
    if settings.pix_init == "real":
        return {"pixels": pack_tiles(problem.data.reveal(problem.pictures_per_class, seed), settings.tiles)}

    pairing = problem.by_group
    means = problem.data.mean_images(pairing.cells, settings.start_members, seed.at("members"))
    images = pack_tiles(means[pairing.owners], settings.tiles)
    if settings.space == "p":
        return {"pixels": images}
    latents = random_latents(renderer, problem.image_labels, seed)
    optimizer = LatentOptimizer(
        latents, START_RATES if "f" in latents else START_RATES_WITHOUT_F, "adam", settings.sharpen
    )
    tick, target = meter.ticker(settings.start_steps), Copies(images)
    for step in range(settings.start_steps):
        optimizer.begin_step(min(1, 2 * (1 - step / settings.start_steps)))
        replace(renderer, tiles=1).backward(latents, target, optimizer.update)
        tick()
        problem.compute.stop_if_abandoned()
    return latents


def fit_latents(
    problem: Problem,
    renderer: Renderer,
    latents: Latents,
    meter: Meter = UNWATCHED,
    amend: Callable[[Target], Target] = lambda target: target,
) -> None:
    """Take the objective's steps in place. A generator whose weights take gradients is trained as well."""
    settings, steps = problem.settings, problem.settings.iterations
    objective: Objective = OBJECTIVES.load(settings.objective)(problem, **settings.objective_options)
    distinct = min(settings.targets or steps, steps)

    @functools.lru_cache(maxsize=distinct if distinct < steps else 0)
    def target(index: int) -> Target:
        return amend(objective.measure(problem.seed.at("target", index), (index + 0.5) / distinct))

    rates = {"pixels": settings.image_rate, "f": settings.image_rate}
    rates["w"] = settings.lr_w if "f" in latents else settings.image_rate
    optimizer = LatentOptimizer(latents, rates, settings.latent_optimizer, settings.sharpen)
    generator_optimizer = _generator_optimizer(renderer, settings.lr_g)
    tick = meter.ticker(steps)
    for step in range(steps):
        optimizer.begin_step(1 - step / steps if settings.latent_optimizer == "adam" else 1)
        loss = renderer.backward(latents, target(step % distinct), optimizer.update)
        objective.after_step()
        if generator_optimizer:
            generator_optimizer.step()
            generator_optimizer.zero_grad()
        if step % CHECK_EVERY == CHECK_EVERY - 1 or step == steps - 1:
            require_finite(loss, problem)
        tick()
        problem.compute.stop_if_abandoned()


def require_finite(values: Tensor, problem: Problem) -> None:
    if values.isfinite().all():
        return
    settings = problem.settings
    flags = ["--lr-img"]
    flags += ["--lr-w"] * (settings.space == "wp" and settings.layer != -1)
    flags += ["--lr-g"] * settings.learns_generator
    flags += ["--lr-lr", "--lr-teacher"] * (settings.objective == "mtt")
    raise RunError(f"Distillation diverged: the loss is no longer finite. Lower {' or '.join(flags)}.")


def _generator_optimizer(renderer: Renderer, rate: float) -> torch.optim.Optimizer | None:
    if not isinstance(renderer.space, GeneratorSpace):
        return None
    weights = [weight for weight in renderer.space.generator.parameters() if weight.requires_grad]
    for weight in weights:
        weight.grad = None  # left by fitting the start
    return torch.optim.SGD(weights, rate, MOMENTUM) if weights else None


@dataclass(frozen=True)
class Copies:
    """The target of reproducing given images."""

    images: Tensor

    @property
    def terms(self) -> list[int]:
        return [1] * len(self.images)

    def score(self, pictures: Tensor, rows: slice) -> Tensor:
        return (pictures - self.images[rows]).square().sum()
