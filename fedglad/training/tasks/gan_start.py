"""The generator that a GAN's training starts from, fitted to the data, and the record of what it becomes."""

from typing import Any

import stylegan_xl
from fedglad.config.data import SIDES
from fedglad.config.gan import GanSettings
from fedglad.core.download import DownloadBar
from fedglad.core.errors import InputError, as_input_error
from fedglad.core.seeds import Seed
from fedglad.events import Listener, Notice
from fedglad.training.tasks.plan import TrainingPlan
from stylegan_xl import Generator
from stylegan_xl.catalogue import fresh_layout, takes_classes
from stylegan_xl.errors import StyleGanError
from stylegan_xl.provenance import Provenance
from stylegan_xl.remodel import namesakes, remodel

COMPACT_MAPPING_RATE = 0.15
"""At the published 0.01, the mapping hardly moves in a training that a CPU can afford."""


@as_input_error(StyleGanError)
def starting_generator(plan: TrainingPlan[GanSettings], listener: Listener) -> Generator:
    """The weights that are to learn require gradients."""
    settings, source, classes = plan.settings, plan.settings.generator, conditions(plan)
    channels, side, _ = plan.shape
    seed = Seed(settings.compute.seed).at("generator").integer()
    if layout := fresh_layout(source):
        shape: dict[str, Any] = {"resolution": side, "img_channels": channels, "classes": len(classes)}
        if layout == "compact":
            shape["mapping_rate"] = COMPACT_MAPPING_RATE
        return stylegan_xl.create(layout, seed=seed, **shape, **settings.shaping).requires_grad_()

    old = stylegan_xl.load(source, progress=DownloadBar(source, listener))
    heads = [settings.head_layers] * _doublings(old.img_resolution, side, settings)
    if (old.img_channels, old.c_dim) != (channels, len(classes)):
        listener(
            Notice(
                f"The generator goes from {old.img_channels} to {channels} colour channels, and from "
                f"{old.c_dim} to {len(classes)} classes, to follow the data."
            )
        )
    new = remodel(old, heads=heads, img_channels=channels, classes=_origins(old, classes), seed=seed)
    if not settings.freeze_stem:
        return new.requires_grad_()
    if old.c_dim != new.c_dim:
        raise InputError(
            f"--freeze-stem keeps the mapping, which has {old.c_dim} classes and needs {new.c_dim}. "
            "Leave it out, or give data with the generator's classes."
        )
    for layer in new.synthesis.layers:
        layer.requires_grad_(layer.spec not in old.architecture.layers)
    return new


def conditions(plan: TrainingPlan[GanSettings]) -> tuple[str, ...]:
    """The generator's classes. It has none if the images do not each have one of several."""
    settings, dataset = plan.settings, plan.dataset
    wanted = takes_classes(settings.generator) and not settings.unconditional
    return dataset.classes if wanted and dataset.has_classes else ()


def record_after(start: Provenance, plan: TrainingPlan[GanSettings], listener: Listener) -> Provenance:
    if plan.synthetic:  # the real images behind the set are not at hand
        return start.model_copy(update={"unknown": True})
    fingerprints = plan.dataset.originals.fingerprints(listener, plan.batches.members.tolist())
    return start.after(plan.dataset.name, fingerprints, conditions(plan))


def _doublings(start: int, side: int, settings: GanSettings) -> int:
    doublings = max(side // start, 1).bit_length() - 1
    sizes = f"{settings.generator} makes images of {start} px, and the data has {side} px."
    same_size = f"give --res {start}" if start in SIDES else "choose another --generator"
    if start << doublings != side:
        raise InputError(f"{sizes} A generator only grows, by doubling: {same_size}.")
    if doublings and not settings.grow:
        raise InputError(f"{sizes} Add --grow for super-resolution heads, or {same_size}.")
    if settings.grow and not doublings:
        raise InputError(f"{sizes} For --grow, give a larger --res, such as {2 * side}.")
    return doublings


def _origins(old: Generator, classes: tuple[str, ...]) -> list[int | None]:
    """The old class that each starts as: by name if any name is known, or else in order."""
    named = namesakes(old, classes)
    if any(index is not None for index in named):
        return named
    return [index if index < old.c_dim else None for index in range(len(classes))]
