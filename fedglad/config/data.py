"""Which images to read, and how to divide them among clients."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, field_validator, model_validator

from fedglad.config.base import option
from fedglad.config.conditions import absent
from fedglad.config.datasets import DATASETS
from fedglad.config.migration import LEGACY
from fedglad.config.resolution import Settings
from fedglad.core.files import as_path

Side = Literal[32, 64, 128, 256, 512]
SIDES: tuple[int, ...] = get_args(Side)
DEFAULT_BETA = 0.5
_DATASET_FAMILIES = dict.fromkeys(re.sub("-.*", "-NAME", name) for name in DATASETS.entries)

LEVELS = ("site", "split", "class", "any")
NO_COLUMN = "none"
READING = ("layout", "label_file", "label_column", "group_column", "client_column")
"""The settings that say what one dataset's folders and tables mean."""

Fit = Literal["crop", "pad", "stretch"]


def absolute(path: Path) -> Path:
    """A saved config must name the same files from any working folder."""
    return as_path(path).absolute()


AbsolutePath = Annotated[Path, AfterValidator(absolute)]


class SourceSettings(Settings):
    heading = "Data"

    dataset: str | None = option(
        None,
        f"One of {', '.join(_DATASET_FAMILIES)}. Without this or --data-path, the bundled sample of "
        "Fashion-MNIST.",
    )
    data_path: AbsolutePath | None = option(
        None,
        "Your own data: images in class folders or beside a table of labels, a zip or tar of those, or "
        ".npz, .pt, parquet, IDX, CIFAR or LEAF files. With --dataset, where its files are. With "
        "--client-dirs, the test data.",
    )
    layout: str | None = option(
        None,
        f"What each level of folders is, such as site/class, in the words {', '.join(LEVELS)}. Without "
        "class, a table has the labels.  [default: follows the data]",
        metavar="LEVEL/...",
    )
    label_file: AbsolutePath | None = option(
        None, "The table of labels.  [default: those among the images]", metavar="FILE.csv"
    )
    label_column: str | None = option(
        None, "The column of labels, or one-hot columns as A,B,C.  [default: the obvious one]"
    )
    group_column: str | None = option(
        None, "The column of patients or other groups, or none.  [default: an obvious one]"
    )
    client_column: str | None = option(
        None, "The column that gives each image's client, or none.  [default: one called client]"
    )
    attribute: str | None = option(
        None, "For multi-label data such as CelebA, the attribute that divides the images into two classes."
    )
    res: Side | None = option(None, "Image side in pixels.  [default: follows the data]")
    max_res: Side = option(
        128, "Without --res, larger photos are reduced to this side.", needs=(absent("res"),)
    )
    fit: Fit = option("crop", "How images that are not square become so.")
    window: tuple[float, float] | None = option(
        None,
        "For 16-bit or float images, the stored values that become black and white.  [default: follows "
        "the data]",
        metavar="LOW HIGH",
    )
    flip: bool | None = option(
        None, "Let augmentation mirror images.  [default: off for digits and your own data]"
    )
    holdout: int | None = option(
        None, "Move this many training images, stratified by class, to validation.", ge=1
    )
    groups: AbsolutePath | None = option(
        None,
        "A table of images and their groups. A group, such as a patient, stays within one split.",
        metavar="FILE.csv",
    )
    duplicates: Literal["together", "anywhere"] = option(
        "together", "Whether copies of an image stay on one side of a split that fedglad makes."
    )

    @field_validator("dataset")
    @classmethod
    def _known_dataset(cls, name: str | None) -> str | None:
        if name is not None and ("/" in name or "\\" in name):
            raise ValueError(f"--dataset takes a name. For your own data, use --data-path {name} alone.")
        return None if name is None else DATASETS.canonical(name)

    @field_validator("layout")
    @classmethod
    def _known_levels(cls, layout: str | None) -> str | None:
        if layout is None:
            return None
        levels = layout.strip().lower().replace("\\", "/").strip("/").split("/")
        repeated = any(levels.count(level) > 1 for level in levels if level != "any")
        if levels != [LEGACY] and (repeated or not set(levels) <= set(LEVELS)):
            raise ValueError(
                f"--layout cannot be {layout!r}. Join some of {', '.join(LEVELS)} with /, such as "
                "site/split/class. Only any may be repeated."
            )
        return "/".join(levels)

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if (self.layout == LEGACY or "class" in str(self.layout)) and (self.label_file or self.label_column):
            raise ValueError(
                f"--layout {self.layout} takes the classes from folders, and --label-file and --label-column "
                "take them from a table. Give a --layout without class, or leave those out."
            )
        if self.window is not None and self.window[0] >= self.window[1]:
            raise ValueError("--window takes the value for black, then a larger one for white.")
        return self

    def undivided(self) -> "DataSettings":
        """The same data, for a command that has no clients."""
        return DataSettings(**{name: getattr(self, name) for name in SourceSettings.fields()})


class DataSettings(SourceSettings):
    heading = "Clients"
    rivals = (("beta", "bias"),)

    nworkers: int = option(10, "The number of clients among which the data is divided.", ge=1)
    beta: float | None = option(
        DEFAULT_BETA,
        "How evenly classes spread over clients (a Dirichlet α): 0.1 is very uneven, 100 is even.",
        gt=0,
        le=1e9,
        needs=(absent("client_dirs"),),
    )
    bias: float | None = option(
        None,
        "In place of --beta: the chance that an image goes to the clients that favour its class.",
        ge=0,
        le=1,
        needs=(absent("client_dirs"),),
    )
    partition_seed: int = option(2020, "Seed of the division among clients.", ge=0, lt=2**32)
    client_dirs: tuple[AbsolutePath, ...] = option(
        (), "Data that is divided already: one folder or file for each client."
    )
    held_out: str | None = option(
        None, "Keep this site out of training, and score it beside the others.", metavar="NAME"
    )

    @model_validator(mode="before")
    @classmethod
    def _fill_division(cls, values: dict[str, Any]) -> dict[str, Any]:
        folders = values.get("client_dirs")
        if folders and isinstance(folders, list | tuple):
            return {"nworkers": max(len(folders) - bool(values.get("held_out")), 1), "beta": None} | values
        return values

    @model_validator(mode="after")
    def _check_data(self) -> Self:
        if self.client_dirs and self.dataset is not None:
            raise ValueError("--client-dirs and --dataset both name the training data. Give only one.")
        if self.client_dirs and len(self.client_dirs) - self.nworkers not in (0, bool(self.held_out)):
            raise ValueError(
                f"--nworkers is {self.nworkers}, but --client-dirs names {len(self.client_dirs)} clients. "
                "Leave --nworkers out, or make it agree."
            )
        return self
