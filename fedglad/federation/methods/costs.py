"""The workloads that the methods which make images have in common."""

from dataclasses import replace
from functools import partial
from itertools import accumulate
from operator import add
from typing import TYPE_CHECKING

from fedglad.config.names import OBJECTIVES
from fedglad.distillation.allocation import SMALLEST_CLASS
from fedglad.distillation.client_data import SMALLEST_GROUP
from fedglad.distillation.distiller import Copies, random_latents
from fedglad.distillation.latents import MAX_RESIDENT_BYTES
from fedglad.distillation.objectives.base import Trajectory
from fedglad.distillation.source import Source
from fedglad.distillation.spaces.base import Latents
from fedglad.distillation.split_backward import Renderer
from fedglad.federation.methods.base import Method
from fedglad.federation.workload import Probe, Work, Workload

if TYPE_CHECKING:
    from fedglad.federation.methods.distilling import DistillingMethod

PROBE_EXAMPLES = 256


def start_step(renderer: Renderer, latents: Latents) -> Work:
    """A step that moves the latents towards given images."""
    return partial(replace(renderer, tiles=1).backward, latents, Copies(renderer.render(latents)), _discard)


def server_training(method: Method, probe: Probe) -> float:
    """The seconds in which all the server's models learn from one example."""
    return sum(probe.training(spec, method.context.server_recipe(1)) for spec in method.specs)


def of_separate_sets(method: "DistillingMethod", probe: Probe) -> Workload:
    """A set is fitted for each client. One class of one is timed."""
    context, settings, renderer = method.context, method.settings, method.renderer()
    federation, synthesis, fitting = settings.federation, settings.synthesis, settings.fitting
    kind, label = OBJECTIVES.load(fitting.objective), int(probe.class_counts.sum(0).argmax())
    examples = probe.data.subset((probe.data.class_ids == label).nonzero()[:PROBE_EXAMPLES, 0])
    count = max(min(renderer.chunk_size, len(examples) // SMALLEST_GROUP), 1)
    count = count if kind.by_cluster else synthesis.ipc or count
    start, end = (context.fresh_network(context.seed.at(side)) for side in (0, 1))
    problem = replace(
        method.problem({label: count}, start, context.seed),
        source=Source(examples, context.classes, context.compute),
        trajectory=Trajectory(start, end),
    )
    measure = partial(kind(problem, **fitting.objective_options).measure, context.seed, 0.5)
    latents = random_latents(renderer, problem.image_labels, context.seed)
    step = partial(renderer.backward, latents, measure(), _discard)

    each_round = [method.images_in(number, probe.class_counts) for number in range(1, federation.rounds + 1)]
    images, turns = sum(each_round), federation.frac * sum(map(bool, each_round))
    starts = 1 + method.start_steps(renderer)
    measurements = min(fitting.targets or fitting.iterations, fitting.iterations)
    measured = turns * (measurements * examples_measured(method, probe) + len(probe.data))
    pools = list(accumulate(each_round, add if federation.pool == "all" else lambda kept, new: new or kept))
    taught = settings.training.server_epochs * sum(pools) * synthesis.tiles
    seconds = {
        "distillation": images / count * starts * probe.shared(lambda: start_step(renderer, latents))
        + images / count * fitting.iterations * probe.shared(lambda: step)
        + measured / len(examples) * probe.shared(lambda: measure),
        "server training": taught * server_training(method, probe),
    }

    pixels = renderer.render(latents).byte() if settings.prior.clamp else renderer.render(latents)
    latent_bytes = sum(tensor.nbytes for tensor in latents.values()) / count
    upload = images * (latent_bytes if method.sends_latents(latents, pixels) else pixels.nbytes / count)
    upload += (
        turns * len(context.client_sizes) * renderer.space.stored_bytes(0, settings.prior.learns_generator)
    )
    largest = max(each_round) / federation.frac * max(context.client_sizes) / len(probe.data)
    memory = 3 * probe.jobs * min(largest * latent_bytes, MAX_RESIDENT_BYTES)
    return Workload(seconds, upload * method.clients_distil, memory, int(pools[-1]))


def examples_measured(method: Method, probe: Probe) -> int:
    """The real examples, of all clients, that one measurement of the objective reads."""
    fitting, counts = method.settings.fitting, probe.class_counts
    if method.settings.privacy.epsilon is not None:
        return int(counts.sum(1).clip(max=fitting.batch_real * method.context.classes).sum())
    if OBJECTIVES.load(fitting.objective).by_cluster:
        return len(probe.data)
    return int(counts[counts >= SMALLEST_CLASS].clip(max=fitting.batch_real).sum())


def _discard(rows: slice, gradients: object) -> None:
    pass
