"""How many synthetic images there are, what parameterises them, and what they are fitted to."""

from typing import Any, ClassVar, Literal

from pydantic import PositiveInt, ValidationInfo, field_validator

from fedglad.config.base import Rivals, Settings, option, plugin_options
from fedglad.config.names import CLIENT_FIT_DEFAULTS, DEFAULT_OBJECTIVE, FEATURES, OBJECTIVES, SPACES

DEFAULT_IPC, DEFAULT_BUDGET = 10, 300
SIZES = ("ipc", "budget", "storage")
GENERATOR_CHOICES = ("generator", "special_gan", "rand_gan_con", "rand_gan_un")

_SET, _SPACE, _FITTING = "Synthetic set", "Space", "Fitting"


def _otherwise(name: str) -> str:
    value = CLIENT_FIT_DEFAULTS[name]
    return f" Other objectives start from {' '.join(map(str, value)) if isinstance(value, tuple) else value}."


class SynthesisSettings(Settings):
    rivals: ClassVar[Rivals] = (SIZES,)

    ipc: int | None = option(
        None,
        f"Images a class in the set or, unless the objective is {DEFAULT_OBJECTIVE}, from each client.  "
        f"[default: {DEFAULT_IPC} for {DEFAULT_OBJECTIVE}]",
        group=_SET,
        ge=1,
        le=100_000,
    )
    budget: int | None = option(
        None,
        f"In place of --ipc: the most images in all.  [default: {DEFAULT_BUDGET} for other objectives]",
        group=_SET,
        ge=1,
    )
    storage: float | None = option(
        None,
        "In place of --ipc: as many images as this many MB of parameters hold.",
        group=_SET,
        gt=0,
        le=1e6,
    )
    distil_every: int = option(
        0,
        "Fit every N rounds, counting back from the last; 0 for the last alone." + _otherwise("distil_every"),
        group=_SET,
        ge=0,
    )
    tiles: int = option(1, "Pictures packed into each image: 1, 4 or 16.", group=_SET)
    learn_labels: bool = option(False, "Fit soft labels along with the images.", group=_SET)
    server_ipc: int | None = option(
        None, "FedDG distils this many images a class from the clients' average step.", group=_SET, ge=1
    )
    keep_latents: bool = option(False, "Clients carry their latents from round to round.", group=_SET)

    @field_validator("tiles")
    @classmethod
    def _square(cls, tiles: int) -> int:
        if tiles not in (1, 4, 16):
            raise ValueError(f"--tiles cannot be {tiles}. Choose 1, 4 or 16.")
        return tiles


class PriorSettings(Settings):
    rivals: ClassVar[Rivals] = (GENERATOR_CHOICES,)

    space: str = option("wp", "wp for a generator's latents, or p for pixels.", group=_SPACE)
    generator: str | None = option(
        None,
        "lean, compact, random:LAYOUT, an official name or a file.  "
        f"[default: lean for {DEFAULT_OBJECTIVE}; else the dataset's own, or compact]",
        group=_SPACE,
        metavar="NAME|PATH",
    )
    special_gan: Literal["ffhq", "pokemon"] | None = option(None, "An unrelated official one.", group=_SPACE)
    rand_gan_con: bool = option(False, "GLaD's random conditional generator.", group=_SPACE)
    rand_gan_un: bool = option(False, "GLaD's random unconditional generator.", group=_SPACE)
    layer: int | None = option(
        None,
        "The cut at which f is optimised; -1 for w only.  [default: follows the generator]",
        group=_SPACE,
    )
    sg_batch: PositiveInt | Literal["auto"] = option(
        "auto", "Images in the generator at once. Its memory follows this.", group=_SPACE
    )
    avg_w: bool = option(False, "Start w from its class's mean.", group=_SPACE)
    rand_f: bool = option(False, "Start f from noise.", group=_SPACE)
    pix_init: Literal["groups", "noise", "real"] = option(
        "groups",
        "Start from the means of groups of five or more, at random, or from real images.",
        group=_SPACE,
    )
    start_members: int | None = option(
        None, "Average only this many of a group, for a sharper start.  [default: all]", group=_SPACE, ge=5
    )
    start_steps: int = option(
        16, "Steps that fit latents to those means." + _otherwise("start_steps"), group=_SPACE, ge=1
    )
    clamp: bool = option(True, "Keep images between black and white.", group=_SPACE)
    learn_g: bool = option(
        False,
        "Train the generator with the set. Where clients fit, the server averages theirs.",
        group=_SPACE,
    )
    learn_g_after: bool = option(
        False, "As --learn-g, but clients send latents for the averaged generator to render.", group=_SPACE
    )

    @property
    def learns_generator(self) -> bool:
        return self.learn_g or self.learn_g_after

    @field_validator("space")
    @classmethod
    def _known_space(cls, name: str) -> str:
        return SPACES.canonical(name)


class FittingSettings(Settings):
    objective: str = option(DEFAULT_OBJECTIVE, f"One of {', '.join(OBJECTIVES.entries)}.", group=_FITTING)
    iterations: int = option(
        288,
        "Steps on the objective in a round that fits." + _otherwise("iterations"),
        group=_FITTING,
        aliases=("Iteration",),
        ge=0,
    )
    targets: int = option(
        3,
        "Measurements of its data that a client's steps cycle through; 0 for one a step.",
        group=_FITTING,
        ge=0,
    )
    features: str = option(
        "trained",
        f"The networks that compare images: {', '.join(FEATURES.entries)}." + _otherwise("features"),
        group=_FITTING,
        aliases=("networks",),
    )
    blend: tuple[float, float] = option(
        (0.0, 1.0),
        "The range of the reference's share in a blend." + _otherwise("blend"),
        group=_FITTING,
        metavar="LOW HIGH",
    )
    reference: Literal["global", "local"] = option(
        "global", "The global model as received, or after local training.", group=_FITTING
    )
    match_logits: bool = option(False, "Match mean logits as well as embeddings.", group=_FITTING)
    logit_weight: float = option(0.001, "FedAF's weight on all clients' mean logits.", group=_FITTING, ge=0)
    augment_matching: bool = option(False, "Augment real and synthetic images alike.", group=_FITTING)
    batch_real: int = option(
        256,
        "Real examples in a measurement: in all for ridge, else of each class or group.",
        group=_FITTING,
        ge=5,
    )
    dis_metric: Literal["ours", "mse", "cos"] = option("ours", "dc's distance.", group=_FITTING)
    syn_steps: int = option(20, "mtt's steps on the synthetic set.", group=_FITTING, ge=1)
    batch_syn: int | None = option(None, "Their batch size.  [default: the whole set]", group=_FITTING, ge=1)
    lr_teacher: float = option(0.01, "Their first step size, which is then learned.", group=_FITTING, gt=0)
    lr_lr: float = option(1e-5, "The rate at which it is learned.", group=_FITTING, ge=0)
    latent_optimizer: Literal["sgd", "adam", "novograd"] = option(
        "novograd",
        "SGD with momentum 0.5, or Adam with a second moment for each value or each image."
        + _otherwise("latent_optimizer"),
        group=_FITTING,
    )
    lr_img: float | None = option(
        None, "Rate of pixels, of f, or of w alone.  [default: follows the space]", group=_FITTING, gt=0
    )
    lr_w: float = option(0.003, "Rate of w beside f.", group=_FITTING, ge=0)
    lr_g: float = option(3e-4, "Rate of the generator." + _otherwise("lr_g"), group=_FITTING, gt=0)
    objective_options: dict[str, Any] = plugin_options(OBJECTIVES, group="Plug-ins")

    @field_validator("features", "objective")
    @classmethod
    def _known_part(cls, name: str, info: ValidationInfo) -> str:
        return (FEATURES if info.field_name == "features" else OBJECTIVES).canonical(name)

    @field_validator("blend")
    @classmethod
    def _shares(cls, blend: tuple[float, float]) -> tuple[float, float]:
        if not 0 <= blend[0] <= blend[1] <= 1:
            raise ValueError("--blend takes two shares from 0 to 1, the smaller first.")
        return blend
