"""The settings of `--task ddpm`, and of `fedglad sample`."""

from pathlib import Path
from typing import Self

from pydantic import model_validator

from fedglad.config.base import option, section
from fedglad.config.compute import DeviceSettings
from fedglad.config.resolution import Settings
from fedglad.config.sparsity import Sparsity
from fedglad.config.train import GenerativeSettings, TrainingDataSettings
from fedglad.core.errors import InputError

MAX_WIDTH = 1024
MAX_TIMESTEPS = 100_000
SAMPLING_STEPS = 50


class DdpmDataSettings(TrainingDataSettings):
    flip: bool | None = option(None, "Also train on mirrored images.")
    test_size: int | None = option(
        256, "Measure the loss on this many test images, and as many for validation.", ge=1
    )


class DdpmSettings(GenerativeSettings):
    """Train a small diffusion model, and draw samples from it. `fedglad sample RUN` draws more."""

    heading = "Training"
    task_name = "ddpm"
    runner = "fedglad.training.tasks.ddpm:DiffusionTraining"

    data: DdpmDataSettings = section()
    sparse: Sparsity = section()

    width: int = option(
        32,
        "The U-Net's channels at its top, a multiple of 8.",
        heading="Model",
        ge=8,
        le=MAX_WIDTH,
        multiple_of=8,
    )
    conditional: bool | None = option(
        None, "Tell the model each image's class.  [default: if images have one class each]", heading="Model"
    )
    timesteps: int = option(1000, "Levels of noise.", heading="Model", ge=1, le=MAX_TIMESTEPS)
    sampling_steps: int | None = option(
        None,
        f"How many of them a sample passes through.  [default: {SAMPLING_STEPS}, or fewer in a short run]",
        heading="Model",
        ge=1,
    )

    steps: int | None = option(1000, "Batches in all.", ge=1, le=10**9)
    batch_size: int = option(32, "Examples in a step.", aliases=("batch_train",), ge=1)
    batch_test: int = option(64, "Batch size of testing and sampling.", ge=1)
    lr: float = option(
        4e-3,
        "Adam's highest rate. It rises to that, then falls along a cosine.",
        aliases=("lr_net",),
        gt=0,
        le=1e9,
    )

    @model_validator(mode="after")
    def _check_steps(self) -> Self:
        check_sampling_steps(self.sampling_steps or 1, self.timesteps)
        return self


class SampleSettings(Settings, DeviceSettings):
    count: int = option(64, "How many images to draw.", ge=1)
    classes: tuple[str, ...] = option(
        (), "Names or numbers, which share the images evenly.  [default: all]", metavar="NAME..."
    )
    sampling_steps: int | None = option(
        None, "Levels of noise that a sample passes through.  [default: the run's]", ge=1
    )
    batch_size: int = option(64, "Images that are drawn at once.", heading="Compute", ge=1)
    seed: int = option(0, "The same seed draws the same images.", ge=0, lt=2**63)
    out: Path = option(
        Path("samples.png"), "A .png grid, or the images and labels as .npz, .pt or .safetensors."
    )


def check_sampling_steps(steps: int, timesteps: int) -> None:
    if steps > timesteps:
        raise InputError(
            f"--sampling-steps is {steps:,}, and the model has only {timesteps:,} timesteps. Lower it."
        )
