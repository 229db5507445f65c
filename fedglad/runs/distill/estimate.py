"""What a plan will cost, from a few timed steps of each kind of work on this machine."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, islice
from operator import add

import torch

from fedglad.config.names import OBJECTIVES
from fedglad.distillation.client_data import SMALLEST_GROUP
from fedglad.distillation.distiller import Copies, Fit, random_latents
from fedglad.distillation.latents import MAX_RESIDENT_BYTES
from fedglad.distillation.objectives.base import Trajectory
from fedglad.distillation.objectives.ridge import HEADS_AT_ONCE
from fedglad.distillation.source import Source
from fedglad.evaluation import tuning
from fedglad.evaluation.tables import CORESETS
from fedglad.federation.methods.distilling import DistillingMethod
from fedglad.federation.methods.shared_set import CALIBRATION_STEPS, CHECKS, PROBE_STEPS, SharedSet
from fedglad.models.names import ModelSpec
from fedglad.privacy.mechanism import Mechanism
from fedglad.privacy.sgd import DpSgd
from fedglad.runs.distill import workload
from fedglad.runs.distill.plan import Plan
from fedglad.runs.hardware import peak_bytes
from fedglad.training.trainer import Recipe, Trainer

PROBE_SECONDS = 0.25
PROBE_EXAMPLES = 256


@dataclass(frozen=True)
class Estimate:
    seconds: dict[str, float]
    """By kind of work."""
    memory_bytes: float
    upload_bytes: float


@dataclass(frozen=True)
class _Images:
    """What distilling costs. Times are seconds for each image, or each real example."""

    start_step: float
    step: float
    measure: float
    latent_bytes: float
    upload_bytes: float


def estimate(plan: Plan) -> Estimate:
    settings, context, probe = plan.settings, plan.context, _Probe(plan)
    asked = settings.federation.frac * settings.federation.rounds
    examples = asked * workload.examples_in_epoch(plan)
    images = [workload.images_in_round(plan, number) for number in range(1, settings.federation.rounds + 1)]
    local = probe.training(
        context.model, context.local_recipe(1), private=settings.privacy.epsilon is not None
    )
    weights = sum(tensor.nbytes for tensor in context.fresh_network(context.seed).state_dict().values())
    seconds, upload, latents = {}, 0.0, 0.0
    if plan.method.trains_locally:
        seconds["local training"] = local * examples * settings.training.local_epochs / probe.jobs
        upload += weights * asked * len(plan.clients)
    if shared := workload.shared_set(plan):
        fits, judged = sum(map(bool, images)), int(max(images)) * settings.synthesis.tiles
        pool = min(shared.pool_size, len(plan.training_data) // SMALLEST_GROUP // settings.synthesis.tiles)
        start_step, step = probe.shared_fit(shared)
        probing = (CHECKS + 1) * min(PROBE_STEPS, 10 * settings.fitting.iterations) * min(judged, 50) * local
        seconds["distillation"] = pool * settings.prior.start_steps * start_step / probe.jobs
        seconds["distillation"] += fits * (settings.fitting.iterations * step + probing)
        seconds |= _server_seconds(
            plan, probe, pool * settings.synthesis.tiles * settings.federation.rounds, judged
        )
        heads = settings.fitting.iterations + min(CALIBRATION_STEPS, settings.iterations)
        head = 2 * (context.fresh_network(context.seed).classifier.in_features + 1) * (context.classes + 2)
        upload += pool * math.prod(context.shape) + fits * heads * head * len(plan.clients)
        latents = 3 * shared.method.stored_bytes(judged)
    elif isinstance(plan.method, DistillingMethod):
        cost = probe.distillation(plan.method)
        starts = settings.prior.start_steps * (
            settings.prior.pix_init == "clusters" and plan.method.renderer().space.uses_generator
        )
        started = next(filter(None, images), 0) if settings.synthesis.keep_latents else sum(images)
        fitting = (starts * started + sum(images)) * cost.start_step
        fitting += settings.fitting.iterations * sum(images) * cost.step
        targets = min(settings.fitting.targets or settings.fitting.iterations, settings.iterations)
        measuring = targets * workload.examples_measured(plan) * cost.measure
        measuring += len(plan.training_data) * (local if settings.privacy.epsilon is None else cost.measure)
        turns = settings.federation.frac * sum(map(bool, images))  # of each client, in rounds that distil
        seconds["distillation"] = (fitting + turns * measuring) / probe.jobs
        pools = list(
            accumulate(images, add if settings.federation.pool == "all" else lambda kept, new: new or kept)
        )
        if settings.synthesis.server_ipc is not None:
            pools = [pool and settings.synthesis.server_ipc * context.classes for pool in pools]
        judged = int(pools[-1]) * settings.synthesis.tiles
        seconds |= _server_seconds(plan, probe, sum(map(int, pools)) * settings.synthesis.tiles, judged)
        if plan.method.clients_distil:
            upload += sum(images) * cost.upload_bytes + turns * len(plan.clients) * _generator_bytes(plan)
        per_client = (
            max(images) / settings.federation.frac * max(context.client_sizes) / len(plan.training_data)
        )
        latents = 3 * probe.jobs * min(per_client * cost.latent_bytes, MAX_RESIDENT_BYTES)
    return Estimate(seconds, probe.peak_bytes + latents + weights * len(plan.clients), upload)


def _generator_bytes(plan: Plan) -> int:
    """What a client sends of a generator that it learns."""
    space = plan.context.renderer and plan.context.renderer.space
    return space.stored_bytes(0, plan.settings.prior.learns_generator) if space else 0


def _server_seconds(plan: Plan, probe: "_Probe", taught: int, judged: int) -> dict[str, float]:
    """The server trains on `taught` pictures over all rounds, and the last set has `judged`."""
    settings, context = plan.settings, plan.context
    specs = settings.evaluation.pool_specs(context.model)
    rates = {spec: probe.training(spec, plan.evaluator.recipe(spec, 1)) for spec in {context.model, *specs}}
    trained = (
        sum(rates.values()) / probe.jobs
        if settings.federation.method == "feddg"
        else rates[context.model] / probe.jobs
    )

    def evaluation(spec: ModelSpec, examples: int, recipe: Recipe | None = None) -> float:
        recipe = recipe or plan.evaluator.recipe(spec, max(examples, 1))
        seen = recipe.epochs * examples + len(plan.evaluator.test) / 2
        return settings.evaluation.num_eval * rates[spec] * seen / probe.jobs

    seconds = sum(evaluation(spec, judged) for spec in specs) * (2 + settings.evaluation.initial_control)
    coresets = {"first": specs[:1], "all": specs, "none": []}[settings.evaluation.coresets]
    seconds += len(CORESETS) * sum(evaluation(spec, judged) for spec in coresets)
    trials = bool(coresets) + 4 * (settings.training.augmentation != settings.training.dsa_strategy)
    seconds += (
        sum(evaluation(spec, judged) for spec in specs[:1])
        * trials
        / tuning.SHORTENING
        / settings.evaluation.num_eval
    )
    early = specs[: 1 if settings.evaluation.wait_eval else None]
    seconds += workload.earlier_evaluations(settings) * sum(evaluation(spec, judged) for spec in early)
    if settings.evaluation.full_control:
        whole = len(plan.training_data)
        seconds += sum(
            evaluation(spec, whole, plan.evaluator.full_recipe(spec, whole, judged)) for spec in specs
        )
    return {"server training": trained * taught * settings.training.server_epochs, "evaluation": seconds}


class _Probe:
    """Times work as the run will do it: on every job at once."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.context = plan, plan.context
        self.jobs = min(self.context.compute.jobs, len(plan.clients))
        self.peak_bytes = 0.0

    def training(self, spec: ModelSpec, recipe: Recipe, private: bool = False) -> float:
        """Seconds for each example."""
        context, settings = self.context, self.context.settings
        rows = torch.arange(min(recipe.batch_size, len(self.plan.training_data)))
        step = Mechanism(rate=1.0, noise_multiplier=1.0, count=1)  # its result is thrown away
        privacy = DpSgd(
            step, len(rows), settings.privacy.max_grad_norm, settings.privacy.max_physical_batch_size
        )

        def prepare() -> Callable[[], object]:
            network, draws = context.fresh_network(context.seed, spec), context.seed.generator()
            examples = self.plan.training_data
            trainer = Trainer(
                network, examples, recipe, context.compute, privacy=privacy if private else None
            )
            return lambda: trainer.step(rows, 1e-6, draws)

        return self._seconds(prepare) / len(rows)

    def distillation(self, method: DistillingMethod) -> _Images:
        context, renderer, data = self.context, method.renderer(), self.plan.training_data
        label = int(data.class_ids.mode().values)
        examples = data.subset((data.class_ids == label).nonzero()[:PROBE_EXAMPLES, 0])
        count = min(renderer.chunk_size, len(examples) // SMALLEST_GROUP)
        if context.settings.fitting.objective != "clusters":
            count = context.settings.synthesis.ipc or count
        start, end = (context.fresh_network(context.seed.at(side)) for side in (0, 1))
        problem = replace(
            method.problem({label: count}, start, context.seed),
            source=Source(examples, context.classes, context.compute),
            trajectory=Trajectory(start, end),
        )
        objective = OBJECTIVES.load(context.settings.fitting.objective)(
            problem, **context.settings.fitting.objective_options
        )
        latents = random_latents(renderer, problem.image_labels, context.seed)
        images, target = renderer.render(latents), objective.measure(context.seed, 0.5)
        whole = replace(renderer, tiles=1)
        latent_bytes = sum(tensor.nbytes for tensor in latents.values()) / count
        sent = images.byte() if context.settings.prior.clamp else images
        sends_latents = method.sends_latents(latents, sent)
        return _Images(
            start_step=self._seconds(lambda: lambda: whole.backward(latents, Copies(images), _discard))
            / count,
            step=self._seconds(lambda: lambda: renderer.backward(latents, target, _discard)) / count,
            measure=self._seconds(lambda: lambda: objective.measure(context.seed, 0.5)) / len(examples),
            latent_bytes=latent_bytes,
            upload_bytes=latent_bytes if sends_latents else sent.nbytes / count,
        )

    def shared_fit(self, shared: SharedSet) -> tuple[float, float]:
        """Seconds for each image in a step of the start, and for a whole step of the fit."""
        context, method = self.context, shared.method
        renderer = method.renderer(trainable=context.settings.prior.learns_generator)
        source = Source(self.plan.training_data, context.classes, context.compute)
        problem = method.problem(dict.fromkeys(range(context.classes), shared.ipc), None, context.seed)
        endless = problem.settings.but(iterations=10**6)
        latents = random_latents(renderer, problem.image_labels, context.seed)
        start = partial(
            replace(renderer, tiles=1).backward, latents, Copies(renderer.render(latents)), _discard
        )
        steps = Fit(replace(problem, settings=endless, clients=source), renderer, latents).steps()
        exchange = self._time(lambda: list(islice(steps, HEADS_AT_ONCE)))
        return self._time(start) / len(problem.image_labels), exchange / HEADS_AT_ONCE

    def _seconds(self, prepare: Callable[[], Callable[[], object]]) -> float:
        """The time of one call of the work that `prepare` sets up for each job."""
        times = self.context.compute.run([lambda: self._time(prepare())] * self.jobs, [1] * self.jobs)
        return sum(times) / len(times)

    def _time(self, work: Callable[[], object]) -> float:
        device = self.context.compute.device
        work()  # the first call builds kernels and plans
        calls, began = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - began) < PROBE_SECONDS or not calls:
            work()
            if device.type != "cpu":
                torch.accelerator.synchronize(device)
            calls += 1
        self.peak_bytes = max(self.peak_bytes, peak_bytes(device))
        return elapsed / calls


def _discard(rows: slice, gradients: object) -> None:
    pass
