"""How many synthetic images there are, what parameterises them, and what they are fitted to."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import PositiveInt, field_validator, model_validator

from fedglad.config.base import Rivals, flag_name, option
from fedglad.config.federation import FederationSettings
from fedglad.config.names import OBJECTIVES

DEFAULT_BUDGET = 300
CONDENSED_DEFAULTS: dict[str, Any] = {"condense": 10, "budget": 800, "growth": 4.0, "iterations": 20}
"""Our method's, when no size is given. Clients make many images quickly, for the server to make few."""
_UNSIZED = "with no size given"
GENERATOR_CHOICES = ("generator", "special_gan", "rand_gan_con", "rand_gan_un")

_SET, _SPACE, _FITTING = "Synthetic set", "Space", "Fitting"


class SynthesisSettings(FederationSettings):
    rivals: ClassVar[Rivals] = (("ipc", "budget"), ("server_ipc", "condense"), GENERATOR_CHOICES)

    ipc: int | None = option(
        None, "Images for each class that a client holds, in each round.", group=_SET, ge=1, le=100_000
    )
    budget: int | None = option(
        None,
        "In place of --ipc: the most images in the final pool, shared by need.  "
        f"[default: {DEFAULT_BUDGET}, or {CONDENSED_DEFAULTS['budget']} when condensing]",
        group=_SET,
        ge=1,
    )
    growth: float = option(
        2.0,
        f"With --budget, each pool's size over the one before; {CONDENSED_DEFAULTS['growth']:g} {_UNSIZED}.",
        group=_SET,
        ge=1,
        le=100,
    )
    distil_every: int = option(
        3,
        "Clients distil every N rounds, counting back from the last; 0 for the last alone.",
        group=_SET,
        ge=0,
    )
    focus: float = option(
        0.85, "How far images move to the examples that the global model finds hard.", group=_SET, ge=0, lt=1
    )
    tiles: int = option(1, "Pictures packed into each image: 1, 4 or 16.", group=_SET)
    condense: int | None = option(
        None,
        "The server distils the pool to at most this many images a class, to judge and export; 0 for none.  "
        f"[default: {CONDENSED_DEFAULTS['condense']} for --method fedglad {_UNSIZED} and no --epsilon]",
        group=_SET,
        ge=0,
    )
    server_ipc: int | None = option(
        None,
        "In place of --condense: exactly this many a class, on which the server also trains.",
        group=_SET,
        ge=1,
    )
    keep_latents: bool = option(False, "Carry latents from round to round.", group=_SET)

    space: Literal["p", "wp"] = option("wp", "Pixels, or a generator's latents.", group=_SPACE)
    generator: str | None = option(
        None,
        "compact, random:LAYOUT, an official name or a file.  [default: the dataset's own, or compact]",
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
    start_steps: int = option(6, "Steps that fit latents to those means.", group=_SPACE, ge=1)
    clamp: bool = option(True, "Keep images between black and white.", group=_SPACE)
    learn_g: bool = option(
        False, "Clients train the generator too, and the server averages it.", group=_SPACE
    )
    learn_g_after: bool = option(False, "The same, but the average renders the images.", group=_SPACE)

    objective: str = option("groups", f"One of {', '.join(OBJECTIVES.entries)}.", group=_FITTING)
    iterations: int = option(
        40,
        f"Steps on the objective in a round; {CONDENSED_DEFAULTS['iterations']} {_UNSIZED}.",
        group=_FITTING,
        aliases=("Iteration",),
        ge=0,
    )
    targets: int = option(
        3, "Measurements of real data that the steps cycle through; 0 for one a step.", group=_FITTING, ge=0
    )
    networks: Literal["fresh", "perturbed", "shifted", "blend"] = option(
        "blend",
        "Match under new networks, or the reference plus noise, plus a new one, or blended with a new one.",
        group=_FITTING,
    )
    blend: tuple[float, float] = option(
        (0.5, 1.0), "The range of the reference's share in a blend.", group=_FITTING, metavar="LOW HIGH"
    )
    reference: Literal["global", "local"] = option(
        "global", "The global model as received, or after local training.", group=_FITTING
    )
    stretch: float = option(
        0.5, "Push each group's target this much further from its class's centre.", group=_FITTING, ge=0
    )
    margin: float = option(
        1.8, "The lead in log-odds that an image's class should have under the reference.", group=_FITTING
    )
    margin_weight: float = option(
        0.003, "That term's weight, against the mean squared feature error.", group=_FITTING, ge=0
    )
    pixel_weight: float = option(
        0.1, "Weight of 8×8 thumbnails, which hold the brightness that norms hide.", group=_FITTING, ge=0
    )
    condense_margin: float = option(3.5, "--margin, when the server condenses.", group=_FITTING)
    condense_pixel_weight: float = option(1.0, "--pixel-weight, when it does.", group=_FITTING, ge=0)
    match_logits: bool = option(False, "Match mean logits as well as embeddings.", group=_FITTING)
    logit_weight: float = option(0.001, "FedAF's weight on all clients' mean logits.", group=_FITTING, ge=0)
    augment_matching: bool = option(False, "Augment real and synthetic images alike.", group=_FITTING)
    dsa_strategy: str = option(
        "color_crop_cutout_flip_scale_rotate", "Augmentation families, or none.", group=_FITTING
    )
    batch_real: int = option(256, "Real examples measured for each class or group.", group=_FITTING, ge=5)
    dis_metric: Literal["ours", "mse", "cos"] = option("ours", "dc's distance.", group=_FITTING)
    syn_steps: int = option(20, "mtt's steps on the synthetic set.", group=_FITTING, ge=1)
    batch_syn: int | None = option(None, "Their batch size.  [default: the whole set]", group=_FITTING, ge=1)
    lr_teacher: float = option(0.01, "Their first step size, which is then learned.", group=_FITTING, gt=0)
    lr_lr: float = option(1e-5, "The rate at which it is learned.", group=_FITTING, ge=0)
    latent_optimizer: Literal["sgd", "adam"] = option(
        "adam", "SGD with momentum 0.5, or Adam with a falling rate.", group=_FITTING
    )
    lr_img: float | None = option(
        None, "Rate of pixels, of f, or of w alone.  [default: follows the space]", group=_FITTING, gt=0
    )
    lr_w: float = option(0.003, "Rate of w beside f.", group=_FITTING, ge=0)
    sharpen: float = option(5.0, "How much Adam raises fine detail in f's gradient.", group=_FITTING, ge=0)
    lr_g: float = option(1e-4, "Rate of the generator.", group=_FITTING, gt=0)

    def distils_in(self, number: int) -> bool:
        left = self.planned_rounds - number
        return left % self.distil_every == 0 if self.distil_every else left <= 0

    @property
    def distilling_rounds(self) -> list[int]:
        return [number for number in range(1, self.rounds + 1) if self.distils_in(number)]

    @property
    def learns_generator(self) -> bool:
        return self.learn_g or self.learn_g_after

    @property
    def image_rate(self) -> float:
        if self.lr_img is not None:
            return self.lr_img
        return 0.2 if self.space == "p" or self.layer == -1 else 0.5

    @classmethod
    def respell(cls, layer: Mapping[str, Any]) -> dict[str, Any]:
        """`--condense none` turns it off. Merely unset, it would fall back to its default."""
        given = super().respell(layer)
        return given | ({"condense": 0} if cls._unsets("condense", given.get("condense")) else {})

    @model_validator(mode="before")
    @classmethod
    def _fill_sizes(cls, values: dict[str, Any]) -> dict[str, Any]:
        if values.get("ipc") is not None or values.get("budget") is not None:
            return values
        ours = str(values.get("method", "fedglad")).strip().lower() == "fedglad"
        unasked = ours and all(values.get(name) is None for name in ("condense", "server_ipc", "epsilon"))
        defaults = CONDENSED_DEFAULTS if unasked or values.get("condense") else {"budget": DEFAULT_BUDGET}
        return values | {name: value for name, value in defaults.items() if values.get(name) is None}

    @field_validator("objective")
    @classmethod
    def _known_objective(cls, name: str) -> str:
        return OBJECTIVES.canonical(name)

    @model_validator(mode="after")
    def _check_synthesis(self) -> Self:
        for group in SynthesisSettings.rivals:
            if len(given := [flag_name(name) for name in group if getattr(self, name)]) > 1:
                raise ValueError(f"{' and '.join(given)} exclude each other. Give only one.")
        if self.tiles not in (1, 4, 16):
            raise ValueError(f"--tiles cannot be {self.tiles}. Choose 1, 4 or 16.")
        if not 0 <= self.blend[0] <= self.blend[1] <= 1:
            raise ValueError("--blend takes two shares from 0 to 1, the smaller first.")
        if self.space == "p" and self.learns_generator:
            raise ValueError("--space p has no generator to learn. Use --space wp, or drop --learn-g.")
        if self.space == "wp" and self.pix_init == "real":
            raise ValueError("--pix-init real starts pixels. Add --space p, or choose groups or noise.")
        return self
