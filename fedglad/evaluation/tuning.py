"""The parts of an evaluation that are learned from real training data alone, and never from the set."""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from fedglad.config.training import DSA
from fedglad.evaluation.evaluator import Evaluator
from fedglad.evaluation.tables import BALANCED
from fedglad.models.network import Network
from fedglad.training.examples import Examples, ImageSet, RealExamples

GEOMETRIC, SHIFTS = "crop_flip_scale_rotate", "flip_shift"
TRIAL_IPC, MAX_VALIDATION, MAX_TRAINING = 10, 1000, 5000
SHORTENING = 3
"""These trainings take this many times fewer steps than an evaluation."""


class Choice(NamedTuple):
    augmentation: str
    flip: bool


def score_augmentations(evaluator: Evaluator, training: RealExamples) -> dict[Choice, float]:
    """The balanced validation accuracy of random real images under each. Colour can carry a class."""
    seed = evaluator.seed.at("augmentation")
    choices = [Choice(families, evaluator.flip) for families in (GEOMETRIC, SHIFTS, DSA)]
    if evaluator.settings.flip is None and not evaluator.flip:  # a mirror may or may not change the class
        choices.append(Choice(SHIFTS, True))
    rows, validation = torch.randperm(len(training), generator=seed.generator()), evaluator.validation
    if validation is None:
        held = min(MAX_VALIDATION, math.ceil(len(rows) / 2))
        rows, validation = rows[held:], training.subset(rows[:held])
    source = evaluator.source(training.subset(rows))
    sizes = {label: TRIAL_IPC for label, count in enumerate(source.class_counts()) if count}
    control = ImageSet(source.reveal(sizes, seed), torch.tensor(list(sizes)).repeat_interleave(TRIAL_IPC))

    def score(choice: Choice) -> float:
        return evaluator.measure(_train_briefly(evaluator, control, choice), validation)[BALANCED]

    scores = evaluator.compute.run([partial(score, choice) for choice in choices], [1] * len(choices))
    return dict(zip(choices, scores, strict=True))


def coreset_network(evaluator: Evaluator, training: RealExamples) -> Network:
    """A network that has learned the data, in whose embedding coresets are chosen."""
    order = torch.randperm(len(training), generator=evaluator.seed.at("selector").generator())
    return _train_briefly(evaluator, training.subset(order[:MAX_TRAINING]), Choice("shift", evaluator.flip))


def _train_briefly(evaluator: Evaluator, examples: Examples, choice: Choice) -> Network:
    recipe = evaluator.recipe(spec := evaluator.pool[0], len(examples))
    recipe = replace(recipe, epochs=math.ceil(recipe.epochs / SHORTENING), **choice._asdict())
    return evaluator.train(spec, examples, recipe, evaluator.seed.at("tuning"))
