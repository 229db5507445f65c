"""Every setting of `fedglad distill`, and the combinations that are refused."""

from pathlib import Path
from typing import Any, Self

from pydantic import model_validator

from fedglad.config.base import option
from fedglad.config.compute import ComputeSettings
from fedglad.config.data import DataSettings
from fedglad.config.evaluation import EvaluationSettings
from fedglad.config.federation import FederationSettings
from fedglad.config.names import METHOD_DEFAULTS
from fedglad.config.synthesis import SynthesisSettings


class DistillSettings(
    ComputeSettings, EvaluationSettings, SynthesisSettings, FederationSettings, DataSettings
):
    rivals = DataSettings.rivals + SynthesisSettings.rivals

    out: Path | None = option(
        None,
        "The run's folder, new or empty.  [default: a new one in --logdir]",
        group="Output",
        metavar="DIR",
        exclude=True,  # so that --config on a run's config.toml repeats the run elsewhere
    )
    logdir: Path = option(
        Path("runs"), "Where runs without --out go.", group="Output", aliases=("save_path",), metavar="DIR"
    )
    force_save: bool = option(False, "Keep every round's checkpoint, not only the last.", group="Output")

    @model_validator(mode="before")
    @classmethod
    def _method_defaults(cls, values: dict[str, Any]) -> dict[str, Any]:
        return METHOD_DEFAULTS.get(str(values.get("method")).strip().lower(), {}) | values

    @model_validator(mode="after")
    def _check_rounds(self) -> Self:
        if self.keep_latents and self.pool == "all":
            raise ValueError(
                "--keep-latents improves one set, so --pool all would hold copies. Use --pool last."
            )
        return self
