"""The tasks of `fedglad train`, and the settings that they share."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import NonNegativeInt, model_validator

from fedglad.config.base import Rivals, option, plain_key, section
from fedglad.config.compute import DeviceSettings
from fedglad.config.data import AbsolutePath, SourceSettings
from fedglad.config.files import read_config
from fedglad.config.output import OutputSettings
from fedglad.config.resolution import Settings
from fedglad.core.errors import InputError
from fedglad.core.files import as_path
from fedglad.core.registry import Registry

KIND = "fedglad train"
DEFAULT_TASK = "classify"
LENGTHS = ("epochs", "steps")

TASKS = Registry(
    "task",
    {
        "classify": "fedglad.config.classify:ClassifySettings",
        "gan": "fedglad.config.gan:GanSettings",
        "ddpm": "fedglad.config.ddpm:DdpmSettings",
    },
)
"""Each task's settings, which name the code that carries it out."""


def task_of(values: Mapping[str, Any], default: str = DEFAULT_TASK) -> str:
    """The task that a settings file or a summary names."""
    named = (value for key, value in values.items() if plain_key(key) == "task")
    return TASKS.canonical(str(next(named, default)))


def task_asked(task: str | None, config: str | Path | None, out: str | Path | None, resume: object) -> str:
    """By --task, or else by --config, or else by the run that is resumed."""
    stored = as_path(out or "") / "config.toml"
    resumed = read_config(stored) if out and resume is True and stored.is_file() else {}
    if "rounds" in resumed:
        raise InputError(f"{out} is a distillation. Resume it with `fedglad distill`.")
    return TASKS.canonical(task or task_of(read_config(as_path(config)) if config else {}, task_of(resumed)))


class TrainingDataSettings(SourceSettings):
    heading = "Data"

    synthetic: AbsolutePath | None = option(
        None, "Train on this run's or export's set. The real data then serves for testing."
    )
    blocks: int | None = option(
        None,
        "Cut the training data into this many blocks, each with a privacy ledger of its own.",
        ge=1,
        le=1000,
    )
    use_blocks: tuple[NonNegativeInt, ...] = option(
        (), "The blocks to train on, numbered from 0.  [default: all]", metavar="N..."
    )
    fraction: float = option(1.0, "Train on this share of the examples, chosen by the seed.", gt=0, le=1)
    test_size: int | None = option(None, "Test on only this many images.  [default: all]", ge=1)

    @model_validator(mode="after")
    def _check_blocks(self) -> Self:
        if self.use_blocks and self.blocks is None:
            raise ValueError("--use-blocks chooses among blocks. Say how many there are, with --blocks N.")
        if len(set(self.use_blocks)) < len(self.use_blocks):
            raise ValueError("--use-blocks names a block twice. Give each once.")
        if self.blocks and max(self.use_blocks, default=0) >= self.blocks:
            raise ValueError(
                f"--use-blocks takes numbers from 0 to {self.blocks - 1}, for --blocks {self.blocks}."
            )
        return self

    @property
    def chosen_blocks(self) -> list[int]:
        return sorted(self.use_blocks or range(self.blocks or 1))


class TrainSettings(Settings):
    """A task derives from this class, and declares again any setting whose default it changes."""

    heading = "Training"
    rivals: ClassVar[Rivals] = (LENGTHS,)
    task_name: ClassVar[str]
    runner: ClassVar[str]
    """The `module:attribute` of the task's `Task`."""

    task: str = option(
        None,
        f"One of {', '.join(TASKS.entries)}. Each has its own flags: see --task NAME --help.  "
        f"[default: {DEFAULT_TASK}]",
        heading="Options",
    )
    data: TrainingDataSettings = section()
    compute: DeviceSettings = section()
    output: OutputSettings = section()

    epochs: int | None = option(10, "Passes over the data.", ge=1, le=100_000)
    steps: int | None = option(None, "In place of --epochs: batches in all.", ge=1, le=10**9)
    batch_size: int = option(128, "Examples in a step.", aliases=("batch_train",), ge=1)
    batch_test: int = option(256, "Batch size of testing.", ge=1)

    evaluate_every: int | None = option(
        None,
        "Steps between logged figures.  [default: 1/20 of the run; at least an epoch, or 50 of --steps]",
        heading="Output",
        ge=1,
    )
    checkpoint_every: int | None = option(
        None, "Steps between checkpoints.  [default: as --evaluate-every]", heading="Output", ge=1
    )

    @classmethod
    def respell(cls, layer: Mapping[str, Any]) -> dict[str, Any]:
        if layer.get("task") and (named := task_of(layer)) != cls.task_name:
            raise InputError(
                f"{getattr(layer, 'origin', 'This')} is for --task {named}, not {cls.task_name}. "
                "Use `fedglad train` without --task, or choose another --out or --config."
            )
        return super().respell(layer)

    @classmethod
    def refuse_absent(cls, key: str) -> None:
        spelt = {plain_key(key), plain_key(key).removeprefix("no_")}
        if owners := [name for name in TASKS.entries if spelt & TASKS.load(name).spellings().keys()]:
            raise InputError(
                f"--{plain_key(key).replace('_', '-')} belongs to --task {' or '.join(owners)}, and this is "
                f"--task {cls.task_name}. Leave it out: `fedglad train --task {cls.task_name} --help` "
                "lists the flags."
            )

    @property
    def memory_advice(self) -> str:
        return "Lower --batch-size, or --batch-test."

    @property
    def poisson(self) -> bool:
        """Whether each example joins each batch by chance."""
        return False

    @property
    def removed_rows(self) -> tuple[int, ...]:
        return ()

    @model_validator(mode="before")
    @classmethod
    def _fill_task(cls, values: dict[str, Any]) -> dict[str, Any]:
        return values | {"task": cls.task_name}


class GenerativeSettings(TrainSettings):
    heading = "Training"

    epochs: int | None = option(None, "In place of --steps: passes over the data.", ge=1, le=100_000)
    sample_every: int | None = option(
        None, "Steps between grids of samples.  [default: 1/5 of the run, or more]", heading="Output", ge=1
    )
