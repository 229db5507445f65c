"""The workloads that the methods which make images have in common."""

from dataclasses import replace
from functools import partial

from fedglad.config.names import OBJECTIVES
from fedglad.distillation.allocation import SMALLEST_CLASS
from fedglad.distillation.distiller import Reconstruction
from fedglad.distillation.spaces.base import Latents
from fedglad.distillation.split_backward import Renderer
from fedglad.federation.methods.base import Method
from fedglad.federation.workload import Probe
from fedglad.training.timing import Work

PROBE_EXAMPLES = 256


def start_step(renderer: Renderer, latents: Latents) -> Work:
    """A step that moves the latents towards given images."""
    target = Reconstruction(renderer.render(latents))
    return partial(replace(renderer, tiles=1).backward, latents, target, discard)


def server_training(method: Method, probe: Probe) -> float:
    """The seconds in which all the server's models learn from one example."""
    return sum(probe.training(spec, method.context.server_recipe(1)) for spec in method.specs)


def examples_measured(method: Method, probe: Probe) -> int:
    """The real examples, of all clients, that one measurement of the objective reads."""
    fitting, counts = method.settings.fitting, probe.class_counts
    if method.settings.privacy.epsilon is not None:
        return int(counts.sum(1).clip(max=fitting.batch_real * method.context.classes).sum())
    if OBJECTIVES.load(fitting.objective).by_cluster:
        return len(probe.data)
    return int(counts[counts >= SMALLEST_CLASS].clip(max=fitting.batch_real).sum())


def discard(rows: slice, gradients: object) -> None:
    pass
