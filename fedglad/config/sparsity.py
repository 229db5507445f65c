"""Scheduled sparse backpropagation (ssProp, arXiv 2408.12561)."""

import math
from collections.abc import Mapping
from copy import copy
from typing import Any, Literal, Self

from pydantic import field_validator, model_validator

from fedglad.config.base import Section, flag_name, option
from fedglad.core.errors import InputError

Schedule = Literal["constant", "linear", "cosine", "bar"]
Channels = Literal["top", "random"]
Stage = Literal["clients", "server", "evaluation"]

MIN_KEEP = 0.2
TOO_NARROW = "{} has no convolutions wide enough for sparse backpropagation to save time, so it stays dense."


class Sparsity(Section):
    """Which of a convolution's output channels its backward pass keeps."""

    heading = "Sparse backpropagation"

    keep: float = option(
        1.0,
        "Train faster by keeping only this share of each convolution's channels in the backward pass.",
        gt=0,
        le=1,
    )
    min_keep: float | None = option(
        None, f"The share that a --schedule falls to.  [default: {MIN_KEEP}]", gt=0, le=1
    )
    schedule: Schedule = option(
        "constant",
        "How the share falls from --keep to --min-keep. bar switches from one to the other in mid-training.",
    )
    interleave: bool = option(False, "Keep every channel in every other epoch, starting with the first.")
    sparse_warmup: int = option(0, "Keep every channel for this many epochs first.", ge=0)
    sparse_period: int | None = option(
        None, "Repeat the schedule every this many steps.  [default: it runs once]", ge=2
    )
    sparse_channels: Channels = option(
        "top", "Keep the channels with the largest gradients, or random ones. --epsilon needs random."
    )
    sparse_weights_only: bool = option(
        False, "Drop channels only from the weights' gradients, not from those passed to earlier layers."
    )

    @property
    def lowest(self) -> float:
        """The fraction at which the schedule ends."""
        if self.schedule == "constant":
            return self.keep
        return MIN_KEEP if self.min_keep is None else self.min_keep

    @property
    def dense(self) -> bool:
        return self.lowest == 1

    @property
    def flags(self) -> str:
        """As they would be typed."""
        given = {name: getattr(self, name) for name in NAMES if getattr(self, name) != getattr(DENSE, name)}
        return " ".join(
            flag_name(name) + ("" if value is True else f" {value}") for name, value in given.items()
        )

    def kept(self, step: int, per_epoch: int, epochs: int) -> float:
        """The fraction kept in a step, counted from 0, of a training of `epochs` × `per_epoch` steps.

        The schedule starts where the warm-up ends. By epoch, it stays at its end if the training goes on.
        """
        step, epochs = step - self.sparse_warmup * per_epoch, epochs - self.sparse_warmup
        epoch = step // per_epoch
        if step < 0 or (self.interleave and epoch % 2 == 0):
            return 1.0
        if period := self.sparse_period:
            place, length, middle = step if self.schedule == "cosine" else step % period, period, period // 2
        elif epochs > 1:
            place, length, middle = min(epoch, epochs - 1), epochs - 1, epochs // 2
        else:
            return self.keep
        if self.schedule == "bar":
            return self.keep if place < middle else self.lowest
        height = 1 - place / length
        if self.schedule == "cosine":
            height = (1 + math.cos(math.pi * place / length)) / 2
        return self.lowest + (self.keep - self.lowest) * height

    def starts_within(self, epochs: float) -> bool:
        """Whether a training of this many epochs gets beyond the dense ones."""
        dense_first = self.interleave or (self.keep == 1 and not self.sparse_period)
        return not self.dense and epochs > self.sparse_warmup + dense_first

    def check_private(self) -> None:
        if not self.dense and self.sparse_channels != "random":
            raise ValueError(
                "Under --epsilon, the top channels would let each example change the others' gradients, "
                "which clipping does not bound. Add --sparse-channels random."
            )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if conflict := self.conflict():
            raise ValueError(conflict)
        return self

    def conflict(self) -> str | None:
        """Why these settings make no sense together, if they do not."""
        if self.lowest > self.keep:
            return (
                f"The schedule falls from --keep, {self.keep:g}, to --min-keep, {self.lowest:g}. "
                f"Give a --min-keep below {self.keep:g}."
            )
        if self.schedule == "constant" and (self.sparse_period or self.min_keep not in (None, self.keep)):
            return (
                f"{'--sparse-period' if self.sparse_period else '--min-keep'} does nothing for a constant "
                "share. Add --schedule linear, cosine or bar, or leave it out."
            )
        changed = [name for name, field in self.fields().items() if getattr(self, name) != field.default]
        if changed and self.dense and "keep" not in self.model_fields_set:  # a sweep's dense cell gives it
            return (
                f"{flag_name(changed[0])} does nothing while every channel is kept. Add --keep {MIN_KEEP}, "
                "for example, or leave it out."
            )
        return None


DENSE = Sparsity()
NAMES = tuple(Sparsity.fields())


class FederatedSparsitySettings(Sparsity):
    heading = "Sparse backpropagation"

    sparse_in: tuple[Stage, ...] = option(
        (),
        "Which trainings are sparse: clients, server, evaluation.  [default: clients server]",
        metavar="NAME...",
    )

    @property
    def sparse_stages(self) -> tuple[Stage, ...]:
        return () if self.dense else self.sparse_in or ("clients", "server")

    def sparsity_in(self, stage: Stage) -> Sparsity:
        return Sparsity(**self.flat(NAMES)) if stage in self.sparse_stages else DENSE

    def check_sparse_epochs(self, epochs: Mapping[Stage, float]) -> None:
        """Refuse a schedule that no stage would reach, given the `epochs` of each."""
        stages = self.sparse_stages
        if stages and not any(self.starts_within(epochs[stage]) for stage in stages):
            counts = ", ".join(f"{stage} {epochs[stage]}" for stage in stages)
            raise InputError(
                f"No epoch would be sparse. Epochs in all: {counts}. Train for longer, lower --keep or "
                "--sparse-warmup, leave --interleave out, or make another stage sparse with --sparse-in."
            )

    @field_validator("sparse_in", mode="before")
    @classmethod
    def _split_stages(cls, given: Any) -> list[str]:
        texts = given if isinstance(given, list | tuple) else [given]
        return sorted(set(" ".join(map(str, texts)).lower().replace(",", " ").split()))


def _for_discriminator(name: str) -> Any:
    field = copy(Sparsity.fields()[name])
    field.description = f"As {flag_name(name)}, for the discriminator."
    return field


class DiscriminatorSparsitySettings(Section):
    d_keep: float = _for_discriminator("keep")
    d_min_keep: float | None = _for_discriminator("min_keep")
    d_schedule: Schedule = _for_discriminator("schedule")
    d_interleave: bool = _for_discriminator("interleave")
    d_sparse_warmup: int = _for_discriminator("sparse_warmup")
    d_sparse_period: int | None = _for_discriminator("sparse_period")
    d_sparse_channels: Channels = _for_discriminator("sparse_channels")
    d_sparse_weights_only: bool = _for_discriminator("sparse_weights_only")

    @property
    def d_sparsity(self) -> Sparsity:
        given = {name.removeprefix("d_"): getattr(self, name) for name in self.model_fields_set}
        return Sparsity.model_construct(**given)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if conflict := self.d_sparsity.conflict():
            raise ValueError(conflict.replace("--", "--d-"))
        return self
