"""The latents behind a run's images, with the generator that renders them."""

from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch

from fedglad.config.distill import DistillSettings
from fedglad.config.files import read_config
from fedglad.config.names import OBJECTIVES, SPACES
from fedglad.core.errors import InputError
from fedglad.core.records import forms
from fedglad.distillation.spaces.base import ImageFormat, Latents
from fedglad.distillation.spaces.generator import GeneratorSpace
from fedglad.federation.checkpoints import stored_state
from fedglad.federation.state import SERVER, Origin
from fedglad.runs.folder import RunFolder
from fedglad.runs.sets import SetStore
from fedglad.runs.stored import StoredSet
from fedglad.runs.tensors import save_tensors
from fedglad.training.examples import Normalisation

TOLERANCE = {"fp32": 1 / 255, "bf16": 16 / 255}
"""How far a pixel may be from the run's, by the precision in which the run rendered it."""


@dataclass(frozen=True)
class RunLatents:
    latents: Latents
    """A row for each image."""
    space: GeneratorSpace

    def save(self, latents: Path, generator: Path) -> dict[str, Any]:
        """Write both files, and return what the manifest says of them."""
        tensors, output = self.space.exported(self.latents)
        tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
        save_tensors(latents, "safetensors", tensors)
        self.space.save_decoder(generator)
        return {
            "file": latents.name,
            "generator": generator.name,
            "layer": self.space.layer,
            "shapes": {name: list(tensor.shape) for name, tensor in tensors.items()},
            "formula": f"pixels = ({output} + 1) / 2, with G = stylegan_xl.load(generator). Where shapes "
            "differ, average the channels, and shrink by area or enlarge bilinearly. "
            "If clamped, clamp to [0, 1].",
        }


def read_latents(stored: StoredSet) -> RunLatents:
    """The latents of a run's set. One image from each client is rendered again, to be sure of them."""
    folder = RunFolder(stored.path)
    settings = DistillSettings.defaults() | read_config(folder.config)
    kind, objective = SPACES.built_in(settings["space"]), OBJECTIVES.built_in(settings["objective"])
    if not (kind and kind.uses_generator):
        raise InputError(f"{stored.path} used no generator, so it has no latents. Leave --latents out.")
    servers = all(origin.client == SERVER for origin in stored.origins)
    if objective and objective.federated and not servers:
        raise InputError(f"The clients of {stored.path} kept no latents. Leave --client or --latents out.")
    if settings["learn_g"] and not servers:
        raise InputError(
            f"With --learn-g, each client of {stored.path} rendered with a generator of its own, "
            "which is not kept. Leave --latents out, or distil with --learn-g-after."
        )
    if settings["learn_g_after"] and len(rounds := {origin.round for origin in stored.origins}) > 1:
        remedy = (
            "Export one --client at a time" if settings.get("keep_latents") else "Distil with --pool last"
        )
        raise InputError(
            f"With --learn-g-after, each round has its own generator, and an export holds one. This set of "
            f"{stored.path} has images from {len(rounds)} rounds. {remedy}, or leave --latents out."
        )
    parts = [_latents_of(folder, origin) for origin in stored.origins]
    statistics, (_, channels, side, _) = stored.manifest["normalisation"], stored.images.images.shape
    normalisation, own = Normalisation(statistics["mean"], statistics["std"]), SetStore(stored.path).generator
    image_format = ImageFormat((channels, side, side), normalisation, stored.manifest["clamped"])
    source = str(own.absolute() if own.is_file() else settings["generator"])
    space = GeneratorSpace.reopen(source, settings["layer"], image_format)
    if settings["learn_g_after"]:
        learned = _kept(folder, stored.origins[-1].round, None, "generator")
    else:
        learned = stored_state(folder.checkpoints, stored.origins[-1].round, None).parts.get("generator", {})
    if learned and forms(learned) != forms(space.decoder.state_dict()):
        raise _other_generator(stored)
    space = space.with_decoder(learned, trainable=False)
    shapes = {name: tensor.shape[1:] for name, tensor in space.example().items()}
    if any({name: tensor.shape[1:] for name, tensor in part.items()} != shapes for part in parts):
        raise _other_generator(stored)
    found = RunLatents({name: torch.cat([part[name] for part in parts]) for name in parts[0]}, space)
    *firsts, count = accumulate((len(next(iter(part.values()))) for part in parts), initial=0)
    if count != len(stored.images.labels) or not all(
        _difference(found, stored, row) <= TOLERANCE[settings["precision"]] for row in firsts
    ):
        raise _other_generator(stored)
    return found


def _other_generator(stored: StoredSet) -> InputError:
    return InputError(
        f"The latents in {stored.path} do not render its images: the generator is no longer the one that "
        "made them all. Restore the generator's file, or leave --latents out."
    )


def _latents_of(folder: RunFolder, origin: Origin) -> Latents:
    """The server has those that it fitted itself, and each client has its own."""
    server = stored_state(folder.checkpoints, origin.round, None).parts
    return server.get(f"latents/{origin.round}/{origin.client}") or _kept(folder, *origin, "latents")


def _kept(folder: RunFolder, round: int, client: int | None, part: str) -> Latents:
    if tensors := stored_state(folder.checkpoints, round, client).parts.get(part):
        return tensors
    raise InputError(
        f"{folder.path} does not hold the {part} of round {round}. A run keeps those of earlier rounds only "
        "with --force-save, and silos keep their own. Choose the last --round, or leave --latents out."
    )


@torch.no_grad()
def _difference(found: RunLatents, stored: StoredSet, row: int) -> float:
    """The largest difference of a pixel between a stored image and its rendering."""
    rendered = found.space.render({name: tensor[row, None] for name, tensor in found.latents.items()})
    return float(
        ((rendered - stored.images.images[row]) * found.space.image_format.normalisation.std).abs().max()
    )
