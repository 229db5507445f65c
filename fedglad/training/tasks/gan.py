"""The GAN task: a StyleGAN-XL generator against a discriminator, each with a trainer of its own."""

import copy
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import stylegan_xl
from fedglad.config.gan import GanSettings
from fedglad.config.generators import generator_digest
from fedglad.core.devices import send
from fedglad.core.errors import InputError
from fedglad.core.records import Record
from fedglad.events import Listener
from fedglad.models.discriminator import Discriminator
from fedglad.models.streams import DrawFrom
from fedglad.training.augmentation import Augmentation
from fedglad.training.codes import principal_codes
from fedglad.training.examples import Examples, Normalisation
from fedglad.training.tasks.base import GRID_SAMPLES, OPTIMIZER, GenerativeTask
from fedglad.training.tasks.gan_start import record_after, starting_generator
from fedglad.training.tasks.plan import TrainingPlan
from fedglad.training.trainer import Recipe
from stylegan_xl import Generator
from stylegan_xl.ops import backend_name
from stylegan_xl.statistics import input_magnitudes, update_w_avg

NARROW_RATE, NARROW_CHANNELS = 0.02, 32
PUBLISHED_RATE = 0.0025
MOMENTUM = 0.5
WARMUP = 0.01
MAGNITUDE_DECAY = 0.999
MAGNITUDE_INTERVAL = 16
"""Steps between measurements, each of which takes a forward pass."""
CODE_LENGTH, CODE_SHARE = 12, 0.9
"""How many of z's numbers describe the real image, and how much of their variance does."""
HELD_OUT_IMAGES = 256


class GanTraining(GenerativeTask[GanSettings]):
    """The non-saturating loss (Goodfellow et al., 2014). One batch of generated images serves both steps.

    Left to the discriminator, a small generator is slow to find shapes, and slower to vary them. So part of
    each z describes one real image, towards which the generated one is also pulled.
    """

    file = "generator.safetensors"
    rate_flags = "--lr or --d-lr"

    def __init__(self, plan: TrainingPlan[GanSettings], listener: Listener) -> None:
        super().__init__(plan, listener)
        settings, dataset, device = self.settings, plan.dataset, plan.compute.device
        plan.check_sparsity(sparsity := settings.sparse)
        plan.check_sparsity(d_sparsity := settings.d_sparse.d_sparsity)
        strategy = settings.strategy(len(plan.batches.members), plan.epochs)
        self.augmentation = Augmentation.parse(strategy, flip=dataset.flip)
        self.normalisation = Normalisation(dataset.mean, dataset.std, device)

        self.generator = starting_generator(plan, listener).to(device)
        self.start = generator_digest(settings.generator)
        self.provenance = record_after(self.generator.provenance, plan, listener)
        self.average = copy.deepcopy(self.generator).requires_grad_(False)
        with DrawFrom(self.seed.at("discriminator").generator()):
            self.discriminator = Discriminator(plan.shape, self.generator.c_dim, settings.d_width).to(device)
        kind = "Conditional" if self.generator.c_dim else "Unconditional"
        self.label = f"{kind} generator of {self.generator.architecture.parameter_count:,} parameters"

        self.recipe = Recipe(
            epochs=plan.epochs,
            batch_size=settings.batch_size,
            optimizer="adam",
            lr=settings.lr or _default_rate(self.generator),
            momentum=MOMENTUM,
            warmup=WARMUP,
            cosine=True,
            sparsity=sparsity,
        )
        self.d_recipe = replace(self.recipe, lr=settings.d_lr, warmup=0.0, sparsity=d_sparsity)
        self.trainer = self.add_trainer(
            OPTIMIZER, self.generator, self.recipe, "The generator", loss=self._generator_loss
        )
        self.d_trainer = self.add_trainer(
            "d_optimizer",
            self.discriminator,
            self.d_recipe,
            "The discriminator",
            loss=self._discriminator_loss,
        )
        self.networks.update(generator=self.generator, average=self.average, discriminator=self.discriminator)
        self._labels = plan.training.class_ids if self.generator.c_dim else torch.zeros(len(plan.training))
        self._codes = None
        if settings.pixel_pull:
            length = min(CODE_LENGTH, self.generator.z_dim)
            self._codes = principal_codes(plan.training, plan.batches.members, self._labels, length)
        self._class_ids: Tensor | None = None
        self._z = self._generated = torch.empty(0)
        self._folder: Path | None = None
        self._stepped = False

    def backend(self) -> str:
        return backend_name(self.plan.compute.device)

    def step(self, step: int) -> None:
        plan, settings = self.plan, self.settings
        rows, draws = plan.batches.at(step), self.seed.at("step", step).generator()
        keep, d_keep = plan.kept(self.recipe.sparsity, step), plan.kept(self.d_recipe.sparsity, step)
        self._z, self._class_ids = self._z_for(rows, draws), self._conditions(self._labels[rows])

        self.discriminator.requires_grad_(False).eval()
        loss = self.trainer.step(rows, self.recipe.rate(step, plan.steps), draws, keep)
        self.discriminator.requires_grad_().train()
        d_loss = self.d_trainer.step(rows, self.d_recipe.rate(step, plan.steps), draws, d_keep)
        assert loss is not None and d_loss is not None
        self.means.add(loss=loss, d_loss=d_loss, keep=keep, d_keep=d_keep)

        if step % MAGNITUDE_INTERVAL == 0:
            self._track_magnitudes()
        # Early steps weigh more, or a short training would end near its start.
        decay = min(settings.averaging, (step + 1) / (step + 10))
        torch._foreach_lerp_(_tensors(self.average), _tensors(self.generator), 1 - decay)
        self._stepped = True

    def measure(self, steps_done: int) -> dict[str, Any]:
        self.check_finite()
        rates = {
            "lr": self.recipe.rate(steps_done - 1, self.plan.steps),
            "d_lr": self.d_recipe.rate(steps_done - 1, self.plan.steps),
        }
        held_out = {name: self._held_out_loss(examples) for name, examples in self.plan.held_out.items()}
        return rates | self.means.take() | held_out

    def samples(self) -> Tensor:
        """Classes run in order, with an equal share of the grid."""
        self.check_finite()
        z = self._noise(GRID_SAMPLES, self.seed.at("samples").generator())
        labels = torch.arange(GRID_SAMPLES) * self.generator.c_dim // GRID_SAMPLES
        return (self._draw(self.average, z, labels) + 1) / 2

    def enter(self, folder: Path) -> None:
        self._folder = folder

    def state(self) -> Record:
        record = super().state() | Record(values={"start": self.start})
        if self._folder and self._stepped:  # a run that is stopped early has a result too
            self._write(self._folder)
        return record

    def restore(self, record: Record) -> None:
        if record.values["start"] != self.start:
            raise InputError(
                f"This run did not start from {self.settings.generator} as it is now. "
                "Give the generator that it started from with --generator, or start a new run."
            )
        super().restore(record)

    def finish(self, folder: Path, figures: dict[str, Any]) -> dict[str, Any]:
        self._write(folder)
        return {"conditional": self.generator.c_dim > 0, "trained_on": self.provenance.describe()}

    def _generator_loss(self, images: Tensor, _: Tensor, draws: torch.Generator) -> Tensor:
        generated = self.generator(self._z, self._class_ids)
        self._generated = generated.detach()
        logits = self.discriminator(self.augmentation(generated, draws), self._class_ids)
        distance = F.l1_loss(generated, self._as_generated(images))
        return F.softplus(-logits).mean() + self.settings.pixel_pull * distance

    def _discriminator_loss(self, images: Tensor, _: Tensor, draws: torch.Generator) -> Tensor:
        both = torch.cat([self._as_generated(images), self._generated])
        return self._adversarial_loss(self.augmentation(both, draws), self._class_ids)

    def _adversarial_loss(self, both: Tensor, class_ids: Tensor | None) -> Tensor:
        """The discriminator's loss on real images and then as many generated ones. 2 ln 2 is chance."""
        twice = None if class_ids is None else class_ids.repeat(2)
        real, generated = self.discriminator(both, twice, batches=2).chunk(2)
        return F.softplus(-real).mean() + F.softplus(generated).mean()

    @torch.no_grad()
    def _held_out_loss(self, examples: Examples) -> dict[str, float]:
        """Far above the training loss, it shows that the discriminator has learnt its images by heart."""
        self.discriminator.eval()
        draws, total = self.seed.at("judge").generator(), 0.0
        chosen = torch.randperm(len(examples), generator=draws)[:HELD_OUT_IMAGES]
        for rows in chosen.split(self.settings.batch_size):
            labels = examples.class_ids[rows]
            generated = self._draw(self.generator, self._noise(len(rows), draws), labels)
            both = torch.cat([self._as_generated(examples.batch(rows)[0]), generated])
            loss = self._adversarial_loss(self.augmentation(both, draws), self._conditions(labels))
            total += len(rows) * float(loss)
        return {"d_loss": total / len(chosen)}

    @torch.no_grad()
    def _draw(self, generator: Generator, z: Tensor, labels: Tensor) -> Tensor:
        ws = generator.mapping(z, self._conditions(labels))
        return torch.cat([generator.synthesis(part) for part in ws.split(self.settings.batch_test)])

    @torch.no_grad()
    def _track_magnitudes(self) -> None:
        ws = self.generator.mapping(self._z, self._class_ids)
        for layer, magnitude in input_magnitudes(self.generator, ws):
            if layer.weight.requires_grad:
                layer.magnitude_ema.lerp_(magnitude, 1 - MAGNITUDE_DECAY**MAGNITUDE_INTERVAL)

    def _write(self, folder: Path) -> None:
        result = copy.deepcopy(self.average)
        update_w_avg(result, self.seed.at("w_avg").generator())
        result.provenance = self.provenance
        stylegan_xl.save(result, folder / self.file)

    def _as_generated(self, images: Tensor) -> Tensor:
        return self.normalisation.undo(images) * 2 - 1

    def _z_for(self, rows: Tensor, draws: torch.Generator) -> Tensor:
        z = self._noise(len(rows), draws)
        if self._codes is not None:
            described = z[:, :CODE_LENGTH]
            described.mul_(math.sqrt(1 - CODE_SHARE)).add_(self._codes[rows], alpha=math.sqrt(CODE_SHARE))
        return send(z, self.plan.compute.device)

    def _noise(self, count: int, draws: torch.Generator) -> Tensor:
        return torch.randn(count, self.generator.z_dim, generator=draws)

    def _conditions(self, labels: Tensor) -> Tensor | None:
        return send(labels, self.plan.compute.device) if self.generator.c_dim else None


def _default_rate(generator: Generator) -> float:
    narrowness = NARROW_CHANNELS / generator.architecture.fourier.channels
    return max(NARROW_RATE * min(narrowness, 1), PUBLISHED_RATE)


def _tensors(network: nn.Module) -> list[Tensor]:
    return list(network.state_dict().values())
