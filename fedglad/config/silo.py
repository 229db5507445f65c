"""What a site's operator decides. The server can change none of it."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import platformdirs
from pydantic import PositiveInt, field_validator, model_validator

from fedglad.config import defaults
from fedglad.config.base import Flag, Section, option, section
from fedglad.config.compute import ComputeSettings
from fedglad.config.conditions import PRIVATE, absent
from fedglad.config.data import DataSettings, Fit, Side
from fedglad.config.defaults import Defaults
from fedglad.config.generators import RELEASED
from fedglad.config.network import backbone_names
from fedglad.config.privacy import MAX_EPSILON, MIN_EPSILON, PrivateRunSettings
from fedglad.config.resolution import Settings
from fedglad.config.synthesis import PriorSettings
from fedglad.core.errors import InputError
from fedglad.core.files import as_path

MOST_EXAMPLES = 10**9
PLAIN_STEM = "site"
RUN_SETTINGS = {"device", "memory", "sg_batch", "backbone", "generator", "generator_is_public"}
"""Those of a run's settings that each site gives for itself."""


def _like(settings: type[Section], name: str) -> Any:
    """A setting of `distill`. Here it always applies, since a site cannot know which runs will come."""
    field = copy(settings.fields()[name])
    field.metadata = [replace(x, needs=()) if isinstance(x, Flag) else x for x in field.metadata]
    return field


class SiteDataSettings(Section):
    heading = "Data"

    data_path: Path | None = option(None, "The site's images, in any form that distill reads.")
    layout: str | None = _like(DataSettings, "layout")
    label_file: Path | None = _like(DataSettings, "label_file")
    label_column: str | None = _like(DataSettings, "label_column")
    attribute: str | None = _like(DataSettings, "attribute")
    res: Side | None = _like(DataSettings, "res")
    max_res: Side = _like(DataSettings, "max_res")
    fit: Fit = _like(DataSettings, "fit")
    window: tuple[float, float] | None = _like(DataSettings, "window")


class SiteComputeSettings(Section):
    heading = "Compute"

    generator: str | None = option(
        None, "The trained generator that runs may use: an official name or a file."
    )
    backbone: tuple[str, ...] = option(
        (),
        "The pretrained networks that runs may use: Hugging Face ids or folders.",
        metavar="NAME|FOLDER...",
    )
    device: str = _like(ComputeSettings, "device")
    memory: float | None = _like(ComputeSettings, "memory")
    sg_batch: PositiveInt | Literal["auto"] = _like(PriorSettings, "sg_batch")

    _name_backbones = field_validator("backbone", mode="before")(backbone_names)

    @field_validator("generator")
    @classmethod
    def _find_generator(cls, source: str | None) -> str | None:
        if source is None or source.lower() in RELEASED:
            return source and source.lower()
        if not (path := as_path(source).absolute()).is_file():
            raise ValueError(f"--generator {source} is neither a file nor an official name.")
        return str(path)


class SiteSettings(Settings):
    """What a silo and a site that sends a file have in common: the data, and the ledger that guards it."""

    heading = "Privacy"
    conditional_defaults: ClassVar[Sequence[Defaults]] = (defaults.BACKBONE,)
    public: ClassVar[tuple[str, ...]] = ("examples", "classes", "res")

    state: Path | None = option(
        None,
        "Where the ledger and stored replies live. Keep one for each dataset, for ever.  "
        "[default: in the user's state folder]",
        heading="Site",
        metavar="DIR",
    )

    data: SiteDataSettings = section()

    epsilon: float | None = option(
        None,
        "The privacy budget ε that all runs and files together may spend. Give this or --no-privacy.",
        ge=MIN_EPSILON,
        le=MAX_EPSILON,
    )
    privacy: bool = option(
        True, "With --no-privacy there is no guarantee: what is sent can reveal the images."
    )
    delta: float = option(1e-5, "The δ of that budget.", gt=0, lt=1)
    classes: tuple[str, ...] = option((), "The classes that the data might hold, stated in public.")

    @field_validator("classes", mode="before")
    @classmethod
    def _split_names(cls, given: Any) -> list[str]:
        """Commas part a lone text, "cat, dog". Among several, a name may hold some: "tench, Tinca tinca"."""
        names = given if isinstance(given, list | tuple) else [given]
        names = str(names[0]).split(",") if len(names) == 1 else names
        return list(dict.fromkeys(filter(None, (str(name).strip(", ") for name in names))))

    @property
    def state_folder(self) -> Path:
        """It does not follow the keys or the data's path, so that changing those renews no budget."""
        return (self.state or platformdirs.user_state_path("fedglad") / "silo").absolute()

    @property
    def undeclared(self) -> str:
        """The flags that privacy needs, since reading these from the files would tell of them."""
        return ", ".join(f"--{name}" for name in self.public if not getattr(self, name))

    def check_choice(self) -> None:
        """Only a site that is about to send must have chosen: `fedglad silo keys` need not."""
        if self.privacy and self.epsilon is None:
            raise InputError(
                "A site must state its privacy. Give --epsilon E, the ceiling on all that it ever sends, or "
                "--no-privacy to send what can reveal its images."
            )

    @model_validator(mode="after")
    def _check_declared(self) -> Self:
        if not self.privacy and (self.epsilon is not None or "delta" in self.model_fields_set):
            raise ValueError("--no-privacy sets no ceiling, so it takes no --epsilon or --delta. Choose one.")
        if self.epsilon is not None and self.undeclared:
            raise ValueError(
                "With --epsilon, a site must state what is public, such as every class that it might hold: "
                f"reading that from its files would tell of them. Give {self.undeclared}."
            )
        return self


class SiloSettings(SiteSettings):
    heading = "Privacy"

    keys: Path | None = option(
        None, "This site's folder from `fedglad silo keys`.", heading="Site", metavar="DIR"
    )
    examples: int | None = option(
        None,
        "The size to state in public: a round number within a factor of 2 of the true one.",
        ge=1,
        le=MOST_EXAMPLES,
    )
    compute: SiteComputeSettings = section()
    generator_is_public: bool = _like(PrivateRunSettings, "generator_is_public")


class ContributeSettings(SiteSettings):
    heading = "Site"
    conditional_defaults = (
        Defaults(absent("backbone"), res=32),
        Defaults(PRIVATE, res=128),
        defaults.BACKBONE,
    )
    public = ("classes",)

    out: Path | None = option(None, "The file to write.", metavar="FILE.safetensors")
    name: str | None = option(
        None, f"The site's name.  [default: the file's stem or, if that is {PLAIN_STEM}, the data's]"
    )
    spend: float | None = option(
        None,
        "The ε of this file, to keep some of --epsilon for later.  [default: all that it admits]",
        heading="Privacy",
        ge=MIN_EPSILON,
        le=MAX_EPSILON,
        needs=(PRIVATE,),
    )
    backbone: tuple[str, ...] = option(
        (),
        "The pretrained networks whose features are summed: Hugging Face ids or folders.  "
        "[default: a fixed scattering transform]",
        heading="Compute",
        metavar="NAME|FOLDER...",
    )
    device: str = _like(ComputeSettings, "device")

    _name_backbones = field_validator("backbone", mode="before")(backbone_names)
