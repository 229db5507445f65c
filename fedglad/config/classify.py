"""The settings of `--task classify`, its presets, and the combinations that are refused."""

from typing import Any, Literal, Self

from pydantic import NonNegativeInt, PositiveInt, model_validator

from fedglad.config import defaults
from fedglad.config.base import option, section
from fedglad.config.data import AbsolutePath
from fedglad.config.network import NetworkSettings, Norm
from fedglad.config.privacy import MAX_EPSILON, MIN_EPSILON, PrivacySettings
from fedglad.config.sparsity import Sparsity
from fedglad.config.train import TrainSettings

PRESETS: dict[str, dict[str, Any]] = {
    "dp-emnist": {
        "dataset": "EMNIST",
        "blocks": 5,
        "test_size": 2000,
        "model": "CNN",
        "optimizer": "adam",
        "lr": 1e-3,
        "anneal": False,
        "batch_size": 1024,
        "epochs": 5,
        "epsilon": 3.0,
        "delta": 1e-8,
        "max_grad_norm": 1.2,
    },
    "dp-svhn": {
        "dataset": "SVHN",
        "model": "ResNet20",
        "optimizer": "sgd",
        "lr": 0.01,
        "anneal": False,
        "batch_size": 128,
        "epochs": 10,
        "epsilon": 1.0,
        "delta": 1e-5,
        "max_grad_norm": 1.0,
    },
}


class ClassifierSettings(NetworkSettings):
    heading = "Model"

    norm: Literal["auto", Norm] = option(  # type: ignore[assignment]
        "auto", "Normalisation. auto is group in ResNet20, and instance elsewhere."
    )


class ClassifySettings(TrainSettings):
    """Train one classifier on real data or a synthetic set, with or without differential privacy."""

    heading = "Training"
    task_name = "classify"
    runner = "fedglad.training.tasks.private:classification"
    presets = PRESETS
    conditional_defaults = defaults.CLASSIFY
    rivals = (*TrainSettings.rivals, ("anneal", "milestones"))

    network: ClassifierSettings = section()
    privacy: PrivacySettings = section()
    sparse: Sparsity = section()

    batch_size: int = option(
        128,
        "Examples in a step. Under --epsilon, their mean number.",
        aliases=("batch_train", "lot_size"),
        ge=1,
    )
    optimizer: Literal["sgd", "adam"] = option("sgd", "SGD, or Adam with decoupled weight decay.")
    lr: float = option(0.05, "The learning rate.", aliases=("lr_net",), gt=0, le=1e9)
    momentum: float = option(0.9, "SGD's momentum, or Adam's β₁.", ge=0, lt=1)
    weight_decay: float = option(5e-4, "Weight decay.", aliases=("reg",), ge=0, le=1e3)
    anneal: bool = option(True, "Let the rate fall to zero along a cosine.")
    milestones: tuple[PositiveInt, ...] = option(
        (), "Instead, divide the rate by 10 after each of these epochs.", metavar="N..."
    )
    dsa_strategy: str = option("none", "Augmentation: any part of color_crop_cutout_flip_scale_rotate.")
    batches: Literal["auto", "shuffled", "poisson"] = option(
        "auto",
        "How batches are drawn from the seed. auto is shuffled or, under --epsilon, secret Poisson samples.",
    )
    remove_points: tuple[NonNegativeInt, ...] = option(
        (), "Leave out these training rows, and keep every batch otherwise as it was.", metavar="N..."
    )

    reduction: Literal["sum", "mean"] = option(
        "sum",
        "How clipped gradients are combined. mean divides by the batch's actual size, and gives no "
        "guarantee.",
        heading="Privacy",
    )
    ledgers: AbsolutePath | None = option(
        None,
        "Where the blocks' ledgers are.  [default: with --blocks, the user's data folder]",
        heading="Privacy",
        metavar="DIR",
    )
    ceiling: float | None = option(
        None,
        "The ε that all jobs on a block may ever spend together.",
        heading="Privacy",
        ge=MIN_EPSILON,
        le=MAX_EPSILON,
    )

    @property
    def memory_advice(self) -> str:
        flag = "--max-physical-batch-size" if self.privacy.epsilon else "--batch-size"
        return f"Lower {flag}, or --batch-test."

    @property
    def poisson(self) -> bool:
        return self.batches == "poisson" or (self.batches == "auto" and self.privacy.epsilon is not None)

    @property
    def removed_rows(self) -> tuple[int, ...]:
        return self.remove_points

    @property
    def seeded_batches(self) -> bool:
        return self.privacy.epsilon is None or self.batches != "auto" or bool(self.remove_points)

    @property
    def no_guarantee(self) -> str | None:
        """Why the run is not differentially private, if it is not."""
        if self.privacy.epsilon is None:
            return "there is no --epsilon"
        if self.reduction == "mean":
            return "--reduction mean divides by the lot's actual size"
        return "its lots follow from the seed" if self.seeded_batches else None

    @model_validator(mode="after")
    def _check_training(self) -> Self:
        if len(self.network.backbone) > 1:
            raise ValueError("A classifier has one backbone. Give --backbone once.")
        if self.privacy.epsilon is None and self.reduction == "mean":
            raise ValueError("--reduction is about clipped gradients. Give --epsilon too, or leave it out.")
        if self.privacy.epsilon is not None:
            self.sparse.check_private()
        if self.ceiling is not None and self.no_guarantee:
            raise ValueError(
                f"--ceiling cannot hold for this run, because {self.no_guarantee}. Leave it out."
            )
        return self
