"""How much a plan asks for, counted before anything runs."""

from fedglad.data.partition import class_counts
from fedglad.distillation.allocation import SMALLEST_CLASS, round_shares
from fedglad.distillation.source import SMALLEST_GROUP
from fedglad.experiment.plan import Plan


def images_in_round(plan: Plan, number: int) -> float:
    """The expected number of images that are distilled in a round."""
    settings = plan.settings
    if not plan.method.distils:
        return 0
    if settings.ipc is not None:
        held = class_counts(plan.dataset.train.labels, plan.clients, plan.dataset.classes) >= SMALLEST_CLASS
        classes = held.size if settings.method == "feddg" else held.sum()
        return settings.frac * settings.ipc * float(classes)
    growth = 1 if settings.keep_latents else settings.growth
    wanted = (settings.budget or 0) * round_shares(settings.rounds, growth, settings.pool == "all")[
        number - 1
    ]
    return settings.frac * min(wanted, len(plan.training_data) / SMALLEST_GROUP / settings.tiles)
