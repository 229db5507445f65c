"""The parts of an evaluation that are learned from real training data alone, and never from the set."""

import math
from dataclasses import dataclass, replace
from functools import partial

import torch

from fedglad.config.synthesis import DSA
from fedglad.distillation.source import Source
from fedglad.evaluation.evaluator import Evaluator
from fedglad.evaluation.metrics import measure
from fedglad.models.network import Network
from fedglad.training.examples import Examples, ImageSet, RealExamples
from fedglad.training.inference import predict
from fedglad.training.trainer import Recipe, train

GEOMETRIC, SHIFTS = "crop_flip_scale_rotate", "flip_shift"
TRIAL_IPC, MOST_VALIDATION, MOST_TAUGHT = 10, 1000, 5000
SHORTENING = 3
"""These trainings take this many times fewer steps than an evaluation."""


@dataclass(frozen=True)
class Choice:
    augmentation: str
    flip: bool

    def __str__(self) -> str:
        return "/".join(family for family in self.augmentation.split("_") if self.flip or family != "flip")


def score_augmentations(evaluator: Evaluator, training_data: RealExamples) -> dict[Choice, float]:
    """The balanced validation accuracy of random real images under each. Colour can carry a class."""
    context, spec, seed = evaluator.context, evaluator.pool[0], evaluator.context.seed.at("augmentation")
    choices = [Choice(families, context.flip) for families in (GEOMETRIC, SHIFTS, DSA)]
    if context.settings.flip is None and not context.flip:  # nobody has said that a mirror changes the class
        choices.append(Choice(SHIFTS, True))
    rows, validation = torch.randperm(len(training_data), generator=seed.generator()), evaluator.validation
    if validation is None:
        held = min(MOST_VALIDATION, math.ceil(len(rows) / 2))
        rows, validation = rows[held:], training_data.subset(rows[:held])
    source = Source(training_data.subset(rows), context.classes, context.compute)
    sizes = {label: TRIAL_IPC for label, count in enumerate(source.class_counts()) if count}
    control = ImageSet(source.reveal(sizes, seed), torch.tensor(list(sizes)).repeat_interleave(TRIAL_IPC))

    def score(choice: Choice) -> float:
        recipe = replace(
            evaluator.recipe(spec, len(control)), augmentation=choice.augmentation, flip=choice.flip
        )
        network = _trained(evaluator, control, replace(recipe, epochs=math.ceil(recipe.epochs / SHORTENING)))
        return measure(
            *predict(network, validation, context.settings.batch_test, context.compute)
        ).balanced_accuracy

    scores = context.compute.run([partial(score, choice) for choice in choices], [1] * len(choices))
    return dict(zip(choices, scores, strict=True))


def selector(evaluator: Evaluator, training_data: RealExamples) -> Network:
    """A network that has learned the data, in whose embedding coresets are chosen."""
    order = torch.randperm(len(training_data), generator=evaluator.context.seed.at("selector").generator())
    examples = training_data.subset(order[:MOST_TAUGHT])
    recipe = evaluator.recipe(evaluator.pool[0], len(examples))
    return _trained(
        evaluator,
        examples,
        replace(recipe, epochs=math.ceil(recipe.epochs / SHORTENING), augmentation="shift"),
    )


def _trained(evaluator: Evaluator, examples: Examples, recipe: Recipe) -> Network:
    context, seed = evaluator.context, evaluator.context.seed.at("tuning")
    train(
        network := context.fresh_network(seed, evaluator.pool[0]),
        examples,
        recipe,
        seed,
        context.compute,
        rate_flag="--lr-eval",
    )
    return network
