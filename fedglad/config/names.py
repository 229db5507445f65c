"""The methods and objectives that can be named. Adding one takes its file and a line here."""

from typing import Any

from fedglad.registry import Registry

OBJECTIVES = Registry(
    "objective",
    {
        "groups": "fedglad.distillation.objectives.means:GroupMatching",
        "dm": "fedglad.distillation.objectives.means:DistributionMatching",
        "dc": "fedglad.distillation.objectives.gradients:GradientMatching",
        "mtt": "fedglad.distillation.objectives.trajectories:TrajectoryMatching",
    },
    plugin_type="fedglad.distillation.objectives.base:Objective",
)

METHODS = Registry(
    "method",
    {
        "fedglad": "fedglad.federation.methods.fedglad:FedGlad",
        "fedavg": "fedglad.federation.methods.fedavg:FedAvg",
        "fedprox": "fedglad.federation.methods.fedprox:FedProx",
        "fednova": "fedglad.federation.methods.fednova:FedNova",
        "feddm": "fedglad.federation.methods.feddm:FedDM",
        "fedaf": "fedglad.federation.methods.fedaf:FedAF",
        "feddg": "fedglad.federation.methods.feddg:FedDG",
    },
    plugin_type="fedglad.federation.methods.base:Method",
)

_IMAGES_ONLY: dict[str, Any] = {"distil_every": 1, "growth": 1.0, "server_epochs": 30, "lr_server": 0.02}
METHOD_DEFAULTS: dict[str, dict[str, Any]] = {
    "feddm": _IMAGES_ONLY | {"objective": "dm", "networks": "perturbed", "reference": "global"},
    "fedaf": _IMAGES_ONLY
    | {"objective": "dm", "networks": "blend", "blend": (0.9, 0.9), "reference": "global"},
    "feddg": _IMAGES_ONLY | {"objective": "mtt", "pix_init": "noise"},
}
"""Where a method's own defaults differ from the general ones."""
