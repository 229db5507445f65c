"""The task of training a diffusion model on the noise-prediction loss."""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedglad.config.ddpm import SAMPLING_STEPS, DdpmSettings
from fedglad.core.devices import send
from fedglad.core.errors import InputError, RunError
from fedglad.events import Listener
from fedglad.models.streams import DrawFrom
from fedglad.training.diffusion import noise_from
from fedglad.training.examples import Normalisation, RealExamples
from fedglad.training.tasks.base import GRID_SAMPLES, MODEL, OPTIMIZER, GenerativeTask
from fedglad.training.tasks.batches import FIXED, some_of
from fedglad.training.tasks.ddpm_model import FILE, Design, DiffusionModel, spread_classes
from fedglad.training.tasks.plan import TrainingPlan
from fedglad.training.trainer import Recipe

WARMUP = 0.05
SAMPLING_SHARE = 0.1
"""Unless the settings say otherwise, grids add about this much to the time of the steps, at most."""
FEWEST_GRID_STEPS = 4
PASSES_IN_A_STEP = 3
"""What a forward and a backward pass cost together, in forward passes."""


class DiffusionTraining(GenerativeTask[DdpmSettings]):
    file = FILE

    def __init__(self, plan: TrainingPlan[DdpmSettings], listener: Listener) -> None:
        super().__init__(plan, listener)
        settings, dataset = plan.settings, plan.dataset
        plan.check_sparsity(settings.sparse)
        if settings.conditional and not dataset.has_classes:
            remedy = "Choose an --attribute as the class, or leave" if dataset.multi_label else "Leave"
            raise InputError(f"--conditional needs one of several classes for each image. {remedy} it out.")
        design = Design(
            channels=plan.shape[0],
            side=plan.shape[1],
            width=settings.width,
            classes=dataset.classes if dataset.has_classes and settings.conditional is not False else (),
            timesteps=settings.timesteps,
            sampling_steps=settings.sampling_steps or min(SAMPLING_STEPS, settings.timesteps),
        )
        self.label = f"{'Conditional' if design.classes else 'Unconditional'} UNet-w{settings.width}"
        with DrawFrom(self.seed.at("weights").generator()):
            self.networks[MODEL] = network = design.network()
        self.model = DiffusionModel(design, network, plan.compute)
        self._normalisation = Normalisation(dataset.mean, dataset.std, plan.compute.device)
        self._recipe = Recipe(
            epochs=plan.epochs,
            batch_size=settings.batch_size,
            optimizer="adam",
            lr=settings.lr,
            momentum=0.9,
            warmup=WARMUP,
            cosine=True,
            augmentation="flip" if settings.data.flip else "none",
            flip=bool(settings.data.flip),
            sparsity=settings.sparse,
        )
        self._trainer = self.add_trainer(OPTIMIZER, network, self._recipe, "The U-Net", loss=self._loss)
        self._affordable = SAMPLING_SHARE * PASSES_IN_A_STEP * settings.batch_size / GRID_SAMPLES
        """The steps of a grid's sampling that one step of training pays for."""
        affordable = max(round(self._affordable * plan.steps), FEWEST_GRID_STEPS)
        self._grid_steps = settings.sampling_steps or min(design.sampling_steps, affordable)

    @property
    def sample_every(self) -> int:
        paid_for = math.ceil(self.model.design.sampling_steps / self._affordable)
        return self.settings.sample_every or max(super().sample_every, paid_for)

    def notices(self) -> Iterator[str]:
        if self._grid_steps < (usual := self.model.design.sampling_steps):
            yield f"The run is short, so its grid takes {self._grid_steps} sampling steps, and not {usual}."

    def step(self, step: int) -> None:
        rate, keep = self._recipe.rate(step, self.plan.steps), self.plan.kept(self._recipe.sparsity, step)
        draws = self.seed.at("draws", step).generator()
        loss = self._trainer.step(self.plan.batches.at(step), rate, draws, keep)
        assert loss is not None
        self.means.add(loss=loss, keep=keep)

    def measure(self, steps_done: int) -> dict[str, Any]:
        self.check_finite()
        held_out = {name: {"loss": self._held_out_loss(split)} for name, split in self.plan.held_out.items()}
        return {"lr": self._recipe.rate(steps_done - 1, self.plan.steps)} | self.means.take() | held_out

    def samples(self) -> Tensor:
        self.check_finite()
        class_ids = spread_classes(range(len(self.model.design.classes)), GRID_SAMPLES)
        return self.model.sample(
            GRID_SAMPLES, class_ids, self.seed, self._grid_steps, self.settings.batch_test
        )

    def finish(self, folder: Path, figures: dict[str, Any]) -> dict[str, Any]:
        self.model.save(folder / self.file)
        return {
            "conditional": bool(self.model.design.classes),
            "test_loss": figures["test"]["loss"],
            "validation_loss": figures.get("validation", {}).get("loss"),
        }

    def _loss(self, images: Tensor, targets: Tensor, draws: torch.Generator) -> Tensor:
        t = self.model.process.draw_timesteps(len(images), draws)
        noise = send(torch.randn(images.shape, generator=draws), images.device)
        return self._losses(images, targets, t, noise).mean()

    def _losses(self, images: Tensor, targets: Tensor, t: Tensor, noise: Tensor) -> Tensor:
        class_ids = None
        if self.model.design.classes:
            class_ids = targets if targets.ndim == 1 else targets.argmax(1)  # a synthetic set's soft labels
        denoiser = partial(self.model.estimate_noise, class_ids=class_ids)
        return self.model.process.losses(denoiser, self._normalisation.undo(images) * 2 - 1, t, noise)

    @torch.no_grad()
    def _held_out_loss(self, examples: RealExamples) -> float:
        """On images, timesteps and noise that ignore the seed, so that any two runs can be compared."""
        rows = some_of(len(examples), self.settings.data.test_size or len(examples), FIXED.at("held out"))
        timesteps = self.model.process.draw_timesteps(len(rows), FIXED.at("timesteps").generator())
        size, losses = self.settings.batch_test, []
        for batch, t in zip(rows.split(size), timesteps.split(size), strict=True):
            streams = [FIXED.at("noise", row).generator() for row in batch.tolist()]
            noise = noise_from(streams, self.plan.shape, self.plan.compute.device)
            losses.append(self._losses(*examples.batch(batch), t, noise))
        if not math.isfinite(loss := float(torch.cat(losses).mean())):
            raise RunError("Training diverged: the loss is no longer finite. Lower --lr.")
        return loss
