"""The parts of an evaluation that are learned from real training data alone, and never from the set."""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from fedglad.config.federation import DSA
from fedglad.evaluation.controls import Embedding
from fedglad.evaluation.evaluator import Evaluator
from fedglad.evaluation.probe import is_frozen
from fedglad.evaluation.tables import BALANCED
from fedglad.models.backbones import load_backbone
from fedglad.models.names import ModelSpec
from fedglad.models.network import Network
from fedglad.training.examples import Examples, ImageSet, RealExamples
from fedglad.training.frozen import real_features

GEOMETRIC, SHIFTS = "crop_flip_scale_rotate", "flip_shift"
TRIAL_IPC, MAX_VALIDATION, MAX_TRAINING = 10, 1000, 5000
SHORTENING = 2
"""These trainings take this many times fewer steps than an evaluation."""


class Choice(NamedTuple):
    augmentation: str
    flip: bool


def is_open(evaluator: Evaluator) -> bool:
    """Whether the settings leave the augmentation to be chosen."""
    training, recipe = evaluator.settings.training, evaluator.settings.evaluation.eval_recipe
    return training.augmentation != training.dsa_strategy and recipe != "reference"


def untuned(evaluator: Evaluator) -> Choice:
    """The augmentation where real data does not choose it."""
    families = GEOMETRIC if is_open(evaluator) else evaluator.settings.training.augmentation
    return Choice(families, evaluator.flip)


def score_augmentations(evaluator: Evaluator, training: RealExamples) -> dict[Choice, float]:
    """The balanced validation accuracy of random real images under each. Colour can carry a class."""
    seed = evaluator.seed.at("augmentation")
    choices = [Choice(families, evaluator.flip) for families in (GEOMETRIC, SHIFTS, DSA)]
    if evaluator.settings.data.flip is None and not evaluator.flip:  # a mirror may change the class, or not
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


def coreset_embedding(evaluator: Evaluator, training: RealExamples, spec: ModelSpec) -> Embedding:
    """A backbone's own features, or else those of a network that has learned the data."""
    if spec.pretrained:
        features = real_features(load_backbone(spec.name), training, evaluator.compute).cpu()
        return lambda rows: features[rows]
    order = torch.randperm(len(training), generator=evaluator.seed.at("selector").generator())
    examples, choice = training.subset(order[:MAX_TRAINING]), Choice("shift", evaluator.flip)
    return partial(evaluator.source(training).embeddings, network=_train_briefly(evaluator, examples, choice))


def _train_briefly(evaluator: Evaluator, examples: Examples, choice: Choice) -> Network:
    spec = next(spec for spec in evaluator.pool if not is_frozen(spec))
    recipe = evaluator.recipe(spec, len(examples))
    recipe = replace(recipe, epochs=math.ceil(recipe.epochs / SHORTENING), **choice._asdict())
    return evaluator.train(spec, examples, recipe, evaluator.seed.at("tuning"))
