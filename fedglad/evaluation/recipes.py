"""How an evaluation network is trained. A set and its controls share one recipe."""

import math
from dataclasses import replace

from fedglad.config.distill import DistillSettings
from fedglad.models.names import ModelSpec
from fedglad.training.trainer import Recipe

QUICK = {"ConvNet": (1500, 5e-3), "AlexNet": (1000, 2e-3), "VGG11": (1000, 5e-3), "ViT": (1400, 5e-3)}
"""The quick recipe's steps, and Adam's rate for a network of width 32 or less. Wider ones take less."""
QUICK_OTHERS = (500, 1e-2)
QUICK_FINE_TUNING = (200, 1.6e-3)
NARROW = 32
MUON_STEPS = {"ConvNet": 500, "AlexNet": 360, "ResNet18": 200, "VGG11": 400, "ViT": 700}
"""Narrow networks get as far in these with Muon. Wide ones are untried."""
QUICK_FEWEST_EPOCHS = 10
REFERENCE_EPOCHS = 1000
FULL_EPOCHS = {"quick": 30, "reference": 100}
"""On all the training data, which converges in far fewer epochs than a set."""


def evaluation_recipe(settings: DistillSettings, spec: ModelSpec, examples: int, flip: bool) -> Recipe:
    """The recipe for a set that holds this many examples."""
    reference = Recipe(
        epochs=settings.evaluation.epoch_eval_train or REFERENCE_EPOCHS,
        batch_size=settings.training.batch_train,
        lr=settings.evaluation.lr_eval or (1e-4 if spec.name == "VGG11" else 1e-3),
        momentum=0.9,
        weight_decay=5e-4,
        warmup=0.5,
        cosine=True,
        averaging=0.995,
        augmentation=settings.training.augmentation,
        flip=flip,
        sparsity=settings.sparse.sparsity_in("evaluation"),
    )
    if settings.evaluation.eval_recipe == "reference":
        return reference
    steps, rate = QUICK_FINE_TUNING if spec.pretrained else QUICK.get(spec.name, QUICK_OTHERS)
    if muon := spec.name in MUON_STEPS and spec.channels <= NARROW:
        steps = MUON_STEPS[spec.name]
    epochs = max(math.ceil(steps / math.ceil(examples / settings.training.batch_train)), QUICK_FEWEST_EPOCHS)
    return replace(
        reference,
        epochs=settings.evaluation.epoch_eval_train or epochs,
        optimizer="muon" if muon else "adam",
        lr=settings.evaluation.lr_eval or rate * min(NARROW / spec.channels, 1),
        weight_decay=0.05,
        warmup=0.1,
        averaging=0.0,
    )
