"""Every setting of `fedglad distill`, and the combinations that are refused."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from pydantic import model_validator

from fedglad.config import migration
from fedglad.config.base import option, plugin_options
from fedglad.config.compute import ComputeSettings
from fedglad.config.data import DataSettings
from fedglad.config.engine import EngineSettings
from fedglad.config.evaluation import EvaluationSettings
from fedglad.config.federation import FederationSettings
from fedglad.config.files import read_config
from fedglad.config.names import CLIENT_FIT_DEFAULTS, DEFAULT_OBJECTIVE, METHOD_DEFAULTS, METHODS, OBJECTIVES
from fedglad.config.private_run import PRIVATE_DEFAULTS, PrivateRunSettings
from fedglad.config.sparsity import FederatedSparsitySettings
from fedglad.config.synthesis import DEFAULT_BUDGET, DEFAULT_IPC, SIZES, SynthesisSettings
from fedglad.config.tensorboard import TensorBoardSettings
from fedglad.models.names import MODELS, ModelSpec


class DistillSettings(
    EngineSettings,
    TensorBoardSettings,
    ComputeSettings,
    FederatedSparsitySettings,
    PrivateRunSettings,
    EvaluationSettings,
    SynthesisSettings,
    FederationSettings,
    DataSettings,
):
    rivals = DataSettings.rivals + SynthesisSettings.rivals

    model_options: dict[str, Any] = plugin_options(MODELS, group="Plug-ins")
    objective_options: dict[str, Any] = plugin_options(OBJECTIVES, group="Plug-ins")
    method_options: dict[str, Any] = plugin_options(METHODS, group="Plug-ins")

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
    force_save: bool = option(False, "Keep every round's checkpoint, not only the last two.", group="Output")

    @classmethod
    def resolve(cls, *layers: Mapping[str, Any], plugins: Iterable[str] = ()) -> Self:
        """A run that is resumed keeps the settings that are not given again."""
        given = cls.merge(*layers)
        resuming = given.get("resume") is True and isinstance(given.get("out"), str | Path)
        if resuming and (stored := Path(given["out"]) / "config.toml").is_file():
            layers = (cls.migrated(read_config(stored)), *layers)
        return super().resolve(*layers, plugins=plugins)

    @classmethod
    def migrated(cls, values: dict[str, Any]) -> dict[str, Any]:
        return migration.migrated(values)

    def model_spec(self, side: int) -> ModelSpec:
        return replace(super().model_spec(side), options=self.model_options)

    @model_validator(mode="before")
    @classmethod
    def _method_defaults(cls, values: dict[str, Any]) -> dict[str, Any]:
        method = METHOD_DEFAULTS.get(str(values.get("method")).strip().lower(), {})
        values = ({} if values.get("epsilon") is None else PRIVATE_DEFAULTS) | method | values
        shared = str(values.get("objective", DEFAULT_OBJECTIVE)).strip().lower() == DEFAULT_OBJECTIVE
        if all(values.get(name) is None for name in SIZES):
            values |= {"ipc": DEFAULT_IPC} if shared else {"budget": DEFAULT_BUDGET}
        return values if shared else CLIENT_FIT_DEFAULTS | values

    @model_validator(mode="after")
    def _check_rounds(self) -> Self:
        if self.soft_labels and self.learn_labels:
            raise ValueError("--soft-labels and --learn-labels are two ways to label the set. Give only one.")
        if self.keep_latents and self.pool == "all":
            raise ValueError(
                "--keep-latents improves one set, so --pool all would hold copies. Use --pool last."
            )
        return self

    @model_validator(mode="after")
    def _check_private_sparsity(self) -> Self:
        if self.epsilon is not None:  # the other stages see only what has been released
            self.sparsity_in("clients").check_private()
        return self
