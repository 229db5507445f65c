"""What a plan will cost: its method's own workload, and then the evaluation of its set."""

from bisect import bisect
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from fedglad.config.distill import DistillSettings
from fedglad.evaluation import tuning
from fedglad.evaluation.alone import alone_recipe, lone_sizes
from fedglad.evaluation.evaluator import Evaluator
from fedglad.evaluation.probe import is_frozen
from fedglad.evaluation.tables import CORESETS
from fedglad.federation.workload import Probe
from fedglad.models.backbones import load_backbone
from fedglad.models.names import ModelSpec
from fedglad.runs.distill.plan import Plan
from fedglad.runs.estimate import Estimate
from fedglad.runs.folder import RunFolder
from fedglad.runs.hardware import peak_bytes
from fedglad.training.examples import RealExamples
from fedglad.training.timing import Timer
from fedglad.training.trainer import Recipe

DRY_RUN_SECONDS = 0.25
"""A dry run times each kind of work for this long. A real run spares one step of each."""
MOST_STAND_INS = 10**7
"""A silo can state any size, and each example that stands in takes an index."""


def estimate(plan: Plan, dry_run: bool = False) -> Estimate:
    data, counts = (plan.training_data, plan.class_counts) if plan.clients else _like_the_test_data(plan)
    probe = Probe(plan.context, data, counts, DRY_RUN_SECONDS * dry_run)
    work = plan.method.workload(probe)
    seconds, evaluator = dict(work.seconds), plan.evaluator
    if work.set_size and evaluator.pool:
        size, earlier = work.set_size * plan.settings.synthesis.tiles, earlier_evaluations(plan.settings)
        seconds["evaluation"] = evaluation_seconds(evaluator, probe, size, earlier)
    if evaluator.pool and not is_frozen(evaluator.model) and (sizes := lone_sizes(evaluator)):
        passes = sum(size * alone_recipe(evaluator, size).epochs for size in sizes.values())
        seconds["sites alone"] = passes * _rate(evaluator, probe, evaluator.model)
    memory = peak_bytes(plan.context.compute.device) + work.memory_bytes
    return Estimate(seconds, memory, work.upload_bytes, tuple(_notes(plan)))


def _like_the_test_data(plan: Plan) -> tuple[RealExamples, np.ndarray]:
    """What stands in for data that is at other sites: as many examples, and their counts by class."""
    test, sizes, classes = plan.evaluator.test, plan.context.client_sizes, plan.context.classes
    rows = torch.arange(min(sum(sizes), MOST_STAND_INS) if len(test) else 0) % max(len(test), 1)
    shares = test.class_ids.bincount(minlength=classes).numpy() / max(len(test), 1)
    return test.subset(rows), np.outer(sizes, shares).round().astype(int)


def _notes(plan: Plan) -> Iterator[str]:
    out, renderer = plan.settings.output.out, plan.context.renderer
    if not plan.clients:
        yield "That counts the sites' work as if it were done here, and no time on the network."
    if out and RunFolder(out).config.is_file():
        yield "That is for the whole run, including what is done."
    if renderer and renderer.space.stands_in and renderer.device.type == "cpu":
        yield "The quick alternative on a CPU is --generator compact, or --preset cpu-cifar10."


def evaluation_seconds(evaluator: Evaluator, timer: Timer, size: int, earlier: int = 0) -> float:
    """Of a set of `size` examples with its controls, and of so many `earlier` sets alone."""
    evaluation, whole = evaluator.settings.evaluation, len(evaluator.training or ())
    rates = {spec: _rate(evaluator, timer, spec) for spec in evaluator.pool}

    def trial(spec: ModelSpec, examples: int, recipe: Recipe) -> float:
        if is_frozen(spec):  # one pass, and the test features serve every trial
            return rates[spec] * examples
        return rates[spec] * (recipe.epochs * examples + len(evaluator.test) / 2)

    each = [trial(spec, size, evaluator.recipe(spec, size)) for spec in rates]
    coresets = {"first": each[:1], "all": each, "none": []}[evaluation.coresets if whole else "none"]
    repeat = (1 + bool(whole) + evaluation.initial_control) * sum(each) + len(CORESETS) * sum(coresets)
    repeat += earlier * (each[0] if evaluation.wait_eval else sum(each))
    if evaluation.full_control and whole:
        repeat += sum(trial(spec, whole, evaluator.full_recipe(spec, whole, size)) for spec in rates)
    tunings = bool(coresets) + 4 * bool(whole and tuning.is_open(evaluator))
    return evaluation.num_eval * repeat + tunings * each[0] / tuning.SHORTENING


def _rate(evaluator: Evaluator, timer: Timer, spec: ModelSpec) -> float:
    """The seconds that an example adds to a pass."""
    if not is_frozen(spec):
        return timer.per_example(partial(evaluator.network, spec, evaluator.seed), evaluator.recipe(spec, 1))
    images = torch.zeros(4, *evaluator.shape, device=evaluator.compute.device)
    return timer.alone(partial(load_backbone(spec.name), images)) / len(images)


def earlier_evaluations(settings: DistillSettings) -> int:
    """The sets that --eval-it judges besides the last. One that stands for several rounds counts once."""
    if not (interval := settings.evaluation.evaluation_interval) or not (made := settings.distilling_rounds):
        return 0
    last = settings.federation.rounds
    due = [number for number in (*range(interval, last, interval), last) if number >= made[0]]
    return len({number if settings.evaluation.soft_labels else bisect(made, number) for number in due}) - 1
