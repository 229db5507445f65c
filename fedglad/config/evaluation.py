"""Which networks test a synthetic set, and how they are trained."""

import math
from dataclasses import replace
from typing import Literal, Self

from pydantic import field_validator, model_validator

from fedglad.config.base import Section, option
from fedglad.core.errors import suggestion
from fedglad.models.names import STRIDING, ModelSpec, backbone_name, check_labels

_CIFAR = "S,AlexNet,ResNet18,VGG11,ViT"
POOLS = {
    "none": "",
    "s": "S",
    "narrow": "S,AlexNet-w16,ResNet18-w8,VGG11-w8,ViT-w32-d2",
    "m": _CIFAR,
    "cifar": _CIFAR,
    "imagenet": "S,ResNet18ImageNet,ResNet34",
}
"""S stands for the matching model."""

FIGURES = ("accuracy", "balanced-accuracy", "auroc", "worst-recall")
RECALL_OF = "recall:"


class EvaluationSettings(Section):
    heading = "Evaluation"

    eval_mode: str = option(
        "narrow",
        "The architectures that are trained on the set to test it: S for --model alone, narrow for five "
        "small ones, M for their published sizes, imagenet, none, or a list such as S,VGG11,ResNet18-w16.",
    )
    num_eval: int = option(1, "How many networks of each architecture are trained on each set.", ge=1)
    eval_it: int = option(0, "Evaluate every N rounds, as well as after the last.", ge=0)
    best_by: str | None = option(
        None,
        f"Choose the best round by this figure on validation data: {', '.join(FIGURES)} or "
        f"{RECALL_OF}CLASS.  [default: accuracy with --eval-it, else the last round]",
        metavar="FIGURE",
    )
    wait_eval: bool = option(False, "Until the last round, evaluate with --model alone.")
    eval_recipe: Literal["quick", "reference"] = option(
        "quick",
        "How they are trained: briefly with Muon or Adam, or GLaD's SGD with weight averaging.",
    )
    epoch_eval_train: int | None = option(
        None, "Epochs of each evaluation.  [default: follows the recipe]", ge=1
    )
    lr_eval: float | None = option(
        None, "The learning rate of each evaluation.  [default: follows the recipe]", gt=0
    )
    batch_test: int = option(128, "Batch size when testing.", ge=1)
    soft_labels: bool = option(
        False,
        "Label the set, and the real images that it is compared with, by the global model's probabilities.",
    )
    coresets: Literal["first", "all", "none"] = option(
        "first",
        "Which architectures also test real images chosen by herding and k-centre, and centroids.",
    )
    initial_control: bool = option(False, "Also evaluate the images before any fitting.")
    full_control: bool = option(False, "Also evaluate the whole training set.")

    @property
    def evaluation_interval(self) -> int:
        """The rounds between evaluations, or 0 for the last alone. --best-by needs some to choose from."""
        return self.eval_it or int(self.best_by is not None)

    @property
    def evaluation_epochs(self) -> float:
        """At most. Unless they are given, they depend on the size of the set."""
        return 0 if self.eval_mode.strip().lower() == "none" else self.epoch_eval_train or math.inf

    @field_validator("best_by")
    @classmethod
    def _known_figure(cls, given: str | None) -> str | None:
        if given is None:
            return None
        if given.lower().startswith(RECALL_OF):
            return RECALL_OF + given[len(RECALL_OF) :]
        if (figure := given.strip().lower().replace("_", "-")) not in FIGURES:
            raise ValueError(
                f"--best-by cannot be {given!r}.{suggestion(figure, FIGURES)} "
                f"Choose from: {', '.join(FIGURES)}, {RECALL_OF}CLASS."
            )
        return figure

    @model_validator(mode="after")
    def _check_choice(self) -> Self:
        if self.best_by and self.eval_mode.strip().lower() == "none":
            raise ValueError("--best-by needs evaluations, and --eval-mode is none. Use --eval-mode S.")
        return self

    @field_validator("eval_mode")
    @classmethod
    def _known_pool(cls, mode: str) -> str:
        _members(mode, ModelSpec("ConvNet"))
        return (
            ",".join(backbone_name(x) if "/" in x else x for x in members_of(mode)) if "/" in mode else mode
        )

    def pool_specs(self, matching: ModelSpec) -> list[ModelSpec]:
        return _members(self.eval_mode, matching)


def members_of(pool: str) -> list[str]:
    """Commas or spaces part the names, but a backbone's whole path may hold spaces."""
    parts = [part.strip() for part in pool.split(",")]
    return [name for part in parts for name in ([part] if part.startswith("/") else part.split())]


def _members(mode: str, matching: ModelSpec) -> list[ModelSpec]:
    if not mode.replace(",", " ").split():
        raise ValueError("--eval-mode is empty. Name a pool or some models, or give none.")
    names = members_of(POOLS.get(mode.strip().lower(), mode))
    specs = [matching if name.upper() == "S" else ModelSpec.parse(name) for name in names]
    check_labels([matching, *specs])
    if mode.strip().lower() == "narrow":
        specs = [replace(spec, stride=matching.stride) if spec.name in STRIDING else spec for spec in specs]
    return list({spec.label: replace(spec, norm=matching.norm) for spec in specs}.values())
