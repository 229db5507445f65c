"""Every setting of `fedglad distill`, and the combinations that are refused."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import model_validator

from fedglad.config import migration
from fedglad.config.base import Settings, flag_name, section
from fedglad.config.compute import ComputeSettings
from fedglad.config.data import DataSettings
from fedglad.config.evaluation import EvaluationSettings
from fedglad.config.federation import FederationSettings
from fedglad.config.files import read_config
from fedglad.config.names import CLIENT_FIT_DEFAULTS, DEFAULT_OBJECTIVE, METHOD_DEFAULTS
from fedglad.config.network import BACKBONE_DEFAULTS, NetworkSettings
from fedglad.config.output import OutputSettings
from fedglad.config.private_run import PRIVATE_DEFAULTS, PrivateRunSettings
from fedglad.config.sparsity import FederatedSparsitySettings
from fedglad.config.synthesis import (
    DEFAULT_BUDGET,
    DEFAULT_IPC,
    SIZES,
    FittingSettings,
    PriorSettings,
    SynthesisSettings,
)
from fedglad.config.training import TrainingSettings
from fedglad.config.transport import TransportSettings


class DistillSettings(Settings):
    data: DataSettings = section()
    federation: FederationSettings = section()
    network: NetworkSettings = section()
    training: TrainingSettings = section()
    synthesis: SynthesisSettings = section()
    prior: PriorSettings = section()
    fitting: FittingSettings = section()
    evaluation: EvaluationSettings = section()
    privacy: PrivateRunSettings = section()
    sparse: FederatedSparsitySettings = section()
    compute: ComputeSettings = section()
    transport: TransportSettings = section()
    output: OutputSettings = section()

    rivals = DataSettings.rivals + SynthesisSettings.rivals + PriorSettings.rivals + NetworkSettings.rivals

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

    def distils_in(self, number: int) -> bool:
        left = self.federation.planned_rounds - number
        return left % self.synthesis.distil_every == 0 if self.synthesis.distil_every else left <= 0

    @property
    def distilling_rounds(self) -> list[int]:
        return [number for number in range(1, self.federation.rounds + 1) if self.distils_in(number)]

    def rate_scale(self, number: int) -> float:
        progress = min((number - 1) / max(self.federation.planned_rounds - 1, 1), 1)
        final = self.training.final_rate
        return final + (1 - final) * (1 + math.cos(math.pi * progress)) / 2

    @model_validator(mode="before")
    @classmethod
    def _method_defaults(cls, values: dict[str, Any]) -> dict[str, Any]:
        method = METHOD_DEFAULTS.get(str(values.get("method")).strip().lower(), {})
        if values.get("backbone"):
            values = BACKBONE_DEFAULTS | {"eval_mode": "S"} | values
        values = ({} if values.get("epsilon") is None else PRIVATE_DEFAULTS) | method | values
        shared = str(values.get("objective", DEFAULT_OBJECTIVE)).strip().lower() == DEFAULT_OBJECTIVE
        if all(values.get(name) is None for name in SIZES):
            values |= {"ipc": DEFAULT_IPC} if shared else {"budget": DEFAULT_BUDGET}
        return values if shared else CLIENT_FIT_DEFAULTS | values

    @model_validator(mode="after")
    def _check_rounds(self) -> Self:
        for group in (*SynthesisSettings.rivals, *PriorSettings.rivals):
            if len(given := [flag_name(name) for name in group if getattr(self, name)]) > 1:
                raise ValueError(f"{' and '.join(given)} exclude each other. Give only one.")
        if self.evaluation.soft_labels and self.synthesis.learn_labels:
            raise ValueError("--soft-labels and --learn-labels are two ways to label the set. Give only one.")
        if self.synthesis.keep_latents and self.federation.pool == "all":
            raise ValueError(
                "--keep-latents improves one set, so --pool all would hold copies. Use --pool last."
            )
        return self

    @model_validator(mode="after")
    def _check_private_sparsity(self) -> Self:
        if self.privacy.epsilon is not None:  # the other stages see only what has been released
            self.sparse.sparsity_in("clients").check_private()
        return self
