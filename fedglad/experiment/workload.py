"""How much a plan asks for, counted before anything runs."""

from fedglad.data.partition import class_counts
from fedglad.distillation.allocation import SMALLEST_CLASS, round_budget
from fedglad.distillation.client_data import SMALLEST_GROUP
from fedglad.experiment.plan import Plan


def images_in_round(plan: Plan, number: int) -> float:
    """The expected number of images that are distilled in a round."""
    settings = plan.settings
    if not plan.method.distils or (plan.method.clients_distil and not settings.distils_in(number)):
        return 0
    if settings.ipc is not None:
        held = class_counts(plan.dataset.train.labels, plan.clients, plan.dataset.classes) >= SMALLEST_CLASS
        classes = held.sum() if plan.method.clients_distil else held.size
        return settings.frac * settings.ipc * float(classes)
    wanted = round_budget(settings, number)
    return settings.frac * min(wanted, len(plan.training_data) / SMALLEST_GROUP / settings.tiles)
