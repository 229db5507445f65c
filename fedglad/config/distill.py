"""Every setting of `fedglad distill`, and the combinations that are refused."""

import math
from collections.abc import Sequence
from typing import Any, Self

from pydantic import model_validator

from fedglad.config import defaults, migration
from fedglad.config.base import Condition, Values, flag_name, plain_key, section
from fedglad.config.compute import ComputeSettings
from fedglad.config.conditions import DISTILS
from fedglad.config.data import DataSettings
from fedglad.config.evaluation import EvaluationSettings
from fedglad.config.federation import FederationSettings, TrainingSettings, TransportSettings
from fedglad.config.names import METHODS
from fedglad.config.network import NetworkSettings
from fedglad.config.output import OutputSettings
from fedglad.config.presets import PRESETS
from fedglad.config.privacy import PrivateRunSettings
from fedglad.config.resolution import Settings
from fedglad.config.sparsity import FederatedSparsitySettings
from fedglad.config.synthesis import FittingSettings, PriorSettings, SynthesisSettings
from fedglad.core.errors import InputError

ITERATION = "Iteration"
_OF_IMAGES = ("synthesis", "prior", "fitting", "evaluation")
"""The sections that apply only to methods that make images. But every method tests its model."""

_EXPERTS = (
    *("buffer_path", "load_all", "max_files", "max_experts", "num_experts"),
    *("max_start_epoch", "expert_epochs", "train_epochs"),
)
_LACKING = {
    "dsa": "Give --dsa-strategy, or --dsa-strategy none",
    "no_aug": "Give --no-augment-matching",
    "outer_loop": "Give --iterations, which counts every step on the images",
    "baseline_method": "Give --method fedavg, fedprox or fednova",
    "feddm": "Give --method feddm, or --preset feddm-cifar10",
    "mom_img": "Give --latent-optimizer sgd, whose momentum is 0.5",
    "idc_factor": "Give --tiles 4 or 16 to pack several pictures into each image",
    "save_it": "Give --force-save to keep every round",
    "eval_all": "Name every architecture in --eval-mode",
    "zca": "Leave it out. `fedglad evaluate --zca` reads sets that were whitened",
    **dict.fromkeys(
        _EXPERTS,
        "Leave it out. --objective mtt needs no stored experts: it matches each client's --local-epochs",
    ),
}
"""GLaD's and FedDG's flags that fedglad lacks, and what to do."""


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

    presets = PRESETS
    conditional_defaults = defaults.DISTILL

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

    @classmethod
    def migrated(cls, values: dict[str, Any]) -> dict[str, Any]:
        return migration.migrated(values)

    @classmethod
    def refuse_absent(cls, key: str) -> None:
        if (name := plain_key(key)) in _LACKING:
            raise InputError(f"fedglad lacks GLaD's or FedDG's --{key.lstrip('-')}. {_LACKING[name]}.")
        if name in migration.RETIRED | migration.CONSTANT:
            raise InputError(f"{flag_name(name)} is gone since 0.1.0. Leave it out, or see CHANGELOG.md.")

    def as_meant(self, given: Values) -> Values:
        """In FedDG's baselines, which fit no images, --Iteration is the local epochs."""
        if ITERATION not in given or DISTILS.holds(self.flat()):
            return given
        rest = {name: value for name, value in given.items() if name != ITERATION}
        if "local_epochs" in self.respell(rest):
            raise InputError("This method's local epochs are given twice, once as --Iteration. Keep one.")
        return rest | {"local_epochs": given[ITERATION]}

    def needs(self, name: str) -> Sequence[Condition]:
        method = self.federation.method
        section = next(key for key, kind in self.sections().items() if name in kind.fields())
        used = Condition(
            f"a method other than {method}",
            lambda _: METHODS.load(method).ignores.isdisjoint({name, section}),
        )
        return [*[DISTILS] * (section in _OF_IMAGES and name != "batch_test"), *super().needs(name), used]

    def check_preset(self, preset: str) -> None:
        if self.privacy.epsilon is None or "epsilon" in self.preset_values(preset):
            return
        values, unused = self.flat(), self.unused()
        if mixed := [
            f"{flag_name(name)} {value}"
            for name, value in defaults.DP_SGD.values.items()
            if self.origin(name) == f"--preset {preset}" and values[name] != value and name not in unused
        ]:
            raise InputError(
                f"--preset {preset} was tuned without privacy, and would replace settings that --epsilon "
                f"needs. Leave the preset out, or give these private defaults, or your own values: "
                f"{' '.join(mixed)}"
            )

    @model_validator(mode="after")
    def _check_rounds(self) -> Self:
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
