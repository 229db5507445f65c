"""How much a plan asks for, counted before anything runs."""

import math
from bisect import bisect

from fedglad.config.distill import DistillSettings
from fedglad.data.partition import class_counts
from fedglad.distillation.allocation import SMALLEST_CLASS, round_budget
from fedglad.distillation.client_data import SMALLEST_GROUP
from fedglad.federation.methods.distilling import DistillingMethod
from fedglad.federation.methods.fedglad import FedGlad
from fedglad.federation.methods.shared_set import SharedSet
from fedglad.runs.distill.plan import Plan


def shared_set(plan: Plan) -> SharedSet | None:
    return plan.method.shared if isinstance(plan.method, FedGlad) else None


def images_in_round(plan: Plan, number: int) -> float:
    """The expected number of images that are distilled in a round, from data or from clients' weights."""
    settings, method = plan.settings, plan.method
    if shared := shared_set(plan):
        return shared.fits_in(number) * shared.ipc * plan.context.classes
    if not isinstance(method, DistillingMethod) or (
        method.clients_distil and not settings.distils_in(number)
    ):
        return 0
    if settings.synthesis.server_ipc is not None and not plan.method.clients_distil:
        return settings.synthesis.server_ipc * plan.context.classes
    if settings.synthesis.ipc is not None:
        held = class_counts(plan.dataset.train.labels, plan.clients, plan.dataset.classes) >= SMALLEST_CLASS
        classes = held.sum() if plan.method.clients_distil else held.size
        return settings.federation.frac * settings.synthesis.ipc * float(classes)
    wanted = round_budget(settings, method.budget)
    return settings.federation.frac * min(
        wanted, len(plan.training_data) / SMALLEST_GROUP / settings.synthesis.tiles
    )


def examples_in_epoch(plan: Plan) -> int:
    """Of all clients. A private epoch is a whole number of lots."""
    sizes, lot = plan.context.client_sizes, plan.settings.privacy.lot_size
    if plan.settings.privacy.epsilon is None:
        return sum(sizes)
    return sum(math.ceil(size / lot) * min(lot, size) for size in sizes)


def examples_measured(plan: Plan) -> int:
    """The real examples, of all clients, that one measurement of the objective reads."""
    if plan.settings.privacy.epsilon is not None:
        lot = plan.settings.fitting.batch_real * plan.context.classes
        return sum(min(size, lot) for size in plan.context.client_sizes)
    if plan.settings.fitting.objective == "clusters":
        return len(plan.training_data)
    counts = class_counts(plan.dataset.train.labels, plan.clients, plan.dataset.classes)
    return int(counts[counts >= SMALLEST_CLASS].clip(max=plan.settings.fitting.batch_real).sum())


def earlier_evaluations(settings: DistillSettings) -> int:
    """The sets that --eval-it judges besides the last. One that stands for several rounds counts once."""
    if not (interval := settings.evaluation.evaluation_interval) or not (made := settings.distilling_rounds):
        return 0
    due = [
        number
        for number in (*range(interval, settings.federation.rounds, interval), settings.rounds)
        if number >= made[0]
    ]
    return len({number if settings.evaluation.soft_labels else bisect(made, number) for number in due}) - 1
