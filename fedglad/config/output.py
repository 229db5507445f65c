"""Where a run is written, and whether it continues an earlier one."""

from importlib.util import find_spec
from pathlib import Path
from typing import Self

from pydantic import field_validator, model_validator

from fedglad.config.base import Section, option


class OutputSettings(Section):
    heading = "Output"

    out: Path | None = option(
        None,
        "The run's folder, new or empty.  [default: a new one in --logdir]",
        metavar="DIR",
        exclude=True,  # so that --config on a run's config.toml repeats the run elsewhere
    )
    logdir: Path = option(Path("runs"), "Where runs without --out go.", aliases=("save_path",), metavar="DIR")
    force_save: bool = option(False, "Keep every checkpoint, not only the latest.")
    resume: bool = option(
        False, "Continue the run in --out, with its settings. Start it if there is none.", exclude=True
    )
    tensorboard: bool = option(False, "Also log the events to tensorboard/ in the folder.")

    @field_validator("tensorboard")
    @classmethod
    def _installed(cls, wanted: bool) -> bool:
        if wanted and find_spec("tensorboard") is None:
            raise ValueError("--tensorboard needs its extra. Run: pip install 'fedglad[tensorboard]'")
        return wanted

    @model_validator(mode="after")
    def _check_resume(self) -> Self:
        if self.resume and self.out is None:
            raise ValueError("--resume needs the run's folder. Add --out DIR.")
        return self
