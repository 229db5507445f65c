"""Settings of `fedglad generator train`, which is `fedglad train --task gan`."""

from typing import Self

from pydantic import field_validator, model_validator

from fedglad.config.base import flag_name, option, section
from fedglad.config.generators import generator_name, is_untrained
from fedglad.config.sparsity import DiscriminatorSparsitySettings, Sparsity
from fedglad.config.train import GenerativeSettings, TrainingDataSettings

HEAD_LAYERS = 4
PIXEL_WEIGHT = 50.0
SCARCE_AUGMENTATION, SCARCE_IMAGES, MANY_EPOCHS = "color_crop_cutout", 5000, 20
SHAPING = ("channels", "layers", "kernel")


class GanDataSettings(TrainingDataSettings):
    flip: bool | None = option(None, "Add mirroring to the augmentation.")


class GanSettings(GenerativeSettings):
    """Train a StyleGAN-XL generator, to serve as a prior. Use public images: it has no privacy."""

    heading = "Training"
    task_name = "gan"
    runner = "fedglad.training.tasks.gan:GanTraining"

    data: GanDataSettings = section()
    sparse: Sparsity = section()
    d_sparse: DiscriminatorSparsitySettings = section()

    generator: str = option(
        "compact",
        "Start from compact, random:LAYOUT, an official name or a file.",
        heading="Generator",
        metavar="NAME|PATH",
    )
    unconditional: bool = option(False, "Ignore the labels.", heading="Generator")
    channels: int | None = option(
        None, "The channels of an untrained generator.  [default: its layout's]", heading="Generator", ge=1
    )
    layers: int | None = option(
        None, "The layers of an untrained generator.  [default: its layout's]", heading="Generator", ge=3
    )
    kernel: int | None = option(
        None,
        "The kernel size of an untrained generator, 1 or 3.  [default: its layout's]",
        heading="Generator",
    )
    grow: bool = option(
        False, "Add a super-resolution head for each doubling up to the images' size.", heading="Generator"
    )
    head_layers: int = option(HEAD_LAYERS, "The depth of each new head.", heading="Generator", ge=3, le=32)
    freeze_stem: bool = option(False, "Train only the new heads.", heading="Generator")

    steps: int | None = option(5000, "Steps of each network.", ge=1, le=10**9)
    batch_size: int = option(
        16, "Real images in a step, and as many generated.", aliases=("batch_train",), ge=2
    )
    batch_test: int = option(16, "Images drawn at once for grids and figures.", ge=1)
    lr: float | None = option(
        None,
        "The generator's rate.  [default: 0.02 up to 32 channels, falling to 0.0025 for wide ones]",
        gt=0,
    )
    d_lr: float = option(0.001, "The discriminator's rate.", gt=0)
    d_width: int = option(24, "The channels of the discriminator's first layer.", ge=1, le=1024)
    dsa_strategy: str | None = option(
        None,
        "Augmentation of the discriminator's inputs, real or generated, or none.  [default: "
        f"{SCARCE_AUGMENTATION} for under {SCARCE_IMAGES:,} images or over {MANY_EPOCHS} epochs]",
    )
    pixel_weight: float | None = option(
        None,
        "Pulls each generated image towards the real one that its z describes; 0 for a plain GAN.  "
        f"[default: {PIXEL_WEIGHT:g}, or 0 from a trained generator]",
        ge=0,
    )
    averaging: float = option(
        0.998,
        "The decay of the moving average of the weights, which is what is saved. 0 for none.",
        ge=0,
        lt=1,
    )

    @property
    def shaping(self) -> dict[str, int]:
        """The overrides of an untrained generator's layout."""
        return {name: value for name in SHAPING if (value := getattr(self, name)) is not None}

    @property
    def pixel_pull(self) -> float:
        """A trained generator has its own meaning for z, which the pull would undo."""
        if self.pixel_weight is not None:
            return self.pixel_weight
        return PIXEL_WEIGHT if is_untrained(self.generator) else 0.0

    def strategy(self, images: int, epochs: int) -> str:
        """Augmentation slows learning, so by default it is for data that could be learnt by heart."""
        if self.dsa_strategy is not None:
            return self.dsa_strategy
        families = [SCARCE_AUGMENTATION] if images < SCARCE_IMAGES or epochs > MANY_EPOCHS else []
        return "_".join(families + ["flip"] * bool(self.data.flip)) or "none"

    _name_generator = field_validator("generator")(generator_name)

    @model_validator(mode="after")
    def _check_generator(self) -> Self:
        untrained = is_untrained(self.generator)
        if self.shaping and not untrained:
            raise ValueError(
                f"{flag_name(min(self.shaping))} shapes an untrained generator. "
                f"Leave it out to start from {self.generator}."
            )
        if self.grow and untrained:
            raise ValueError(
                "--grow adds to a trained generator. Give one with --generator, or leave --grow out: "
                "an untrained one is built at the images' size."
            )
        if not self.grow and (self.freeze_stem or self.head_layers != HEAD_LAYERS):
            flag = "--freeze-stem" if self.freeze_stem else "--head-layers"
            raise ValueError(f"{flag} is about new heads. Add --grow, or leave it out.")
        return self
