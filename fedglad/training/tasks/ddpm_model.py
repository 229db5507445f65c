"""A diffusion model: its U-Net and process together, its samples, and its file."""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Self

import safetensors
import torch
from pydantic import BaseModel, Field
from torch import Tensor

from fedglad.config.ddpm import MAX_TIMESTEPS, MAX_WIDTH
from fedglad.core.compute import Compute
from fedglad.core.devices import send
from fedglad.core.errors import InputError
from fedglad.core.files import check_format
from fedglad.core.interrupts import interrupts_deferred
from fedglad.core.seeds import Seed
from fedglad.events import Listener, Progress, ignore
from fedglad.models.unet import UNet
from fedglad.training.diffusion import Diffusion, noise_from
from fedglad.training.tasks.state import FORMAT, save_weights

FILE = "ddpm.safetensors"


class Design(BaseModel, frozen=True):
    channels: int = Field(ge=1, le=3)
    side: int = Field(ge=32, le=512)
    width: int = Field(ge=1, le=MAX_WIDTH)
    classes: tuple[str, ...]
    """Empty if the model is unconditional."""
    timesteps: int = Field(ge=1, le=MAX_TIMESTEPS)
    sampling_steps: int = Field(ge=1)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, self.side, self.side

    def network(self) -> UNet:
        return UNet(self.channels, self.side, self.width, len(self.classes))


class DiffusionModel:
    def __init__(self, design: Design, network: UNet, compute: Compute) -> None:
        self.design, self.compute, self.process = design, compute, Diffusion(design.timesteps)
        self.network = network.to(compute.device)

    @classmethod
    def load(cls, path: Path, compute: Compute) -> Self:
        try:
            with interrupts_deferred(), safetensors.safe_open(path, "pt") as file:
                described = json.loads(file.metadata()["fedglad"])
                check_format(path, described["format"], FORMAT)
                design = Design.model_validate(described["ddpm"])
                weights = {name: file.get_tensor(name).float() for name in file.keys()}  # noqa: SIM118
            with torch.device("meta"):  # so the file's own size bounds the memory
                network = design.network()
            network.load_state_dict(weights, assign=True)
        except InputError:
            raise
        except (safetensors.SafetensorError, LookupError, TypeError, ValueError, RuntimeError):
            raise InputError(
                f"{path} is damaged, or is no diffusion model. Give a run of `fedglad train --task ddpm`."
            ) from None
        return cls(design, network, compute)

    def save(self, path: Path) -> None:
        save_weights(self.network, path, {"ddpm": self.design.model_dump()})

    def estimate_noise(self, noisy: Tensor, t: Tensor, class_ids: Tensor | None) -> Tensor:
        """The network corrects √(1 − ᾱ)·x, the best guess for white images.

        Left to copy its input at high noise, a small network errs a little, and the sampler divides by √ᾱ.
        """
        signal, spread = self.process.scales(t, noisy.device)
        levels = send(t / self.design.timesteps, noisy.device)
        with self.compute.autocast():
            correction = self.network(noisy, levels, class_ids)
        return spread * noisy + signal * correction.float()

    def sample(
        self,
        count: int,
        class_ids: Tensor | None,
        seed: Seed,
        steps: int,
        batch_size: int,
        listener: Listener = ignore,
    ) -> Tensor:
        """On the CPU, 0 black and 1 white. Each image has its own stream, whatever the batch size."""
        images, device = torch.empty(count, *self.design.shape), self.compute.device
        for places in torch.arange(count).split(batch_size):
            listener(Progress("Sampling", int(places[0]), count, "image"))
            streams = [seed.at("sample", place).generator() for place in places.tolist()]
            noise = partial(noise_from, streams, self.design.shape, device)
            own = None if class_ids is None else class_ids[places].to(device)
            sampled = self.process.sample(partial(self.estimate_noise, class_ids=own), noise, steps)
            images[places] = (sampled.cpu() + 1) / 2
        listener(Progress("Sampling", count, count, "image"))
        return images


def spread_classes(classes: Sequence[int], count: int) -> Tensor | None:
    """A class for each of `count` images, in even runs. None if there are no classes."""
    return torch.tensor(classes)[torch.arange(count) * len(classes) // count] if classes else None
