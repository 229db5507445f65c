"""The methods and parts of distillation that can be named. Adding one takes its file and a line here."""

from typing import Any

from fedglad.core.registry import Registry

SPACES = Registry(
    "space",
    {
        "wp": "fedglad.distillation.spaces.generator:GeneratorSpace",
        "p": "fedglad.distillation.spaces.pixels:PixelSpace",
    },
    plugin_type="fedglad.distillation.spaces.base:Space",
)

FEATURES = Registry(
    "feature source",
    {
        "trained": "fedglad.distillation.features.trained:Trained",
        "fresh": "fedglad.distillation.features.drawn:Fresh",
        "blend": "fedglad.distillation.features.drawn:Blended",
        "shifted": "fedglad.distillation.features.drawn:Shifted",
        "perturbed": "fedglad.distillation.features.drawn:Perturbed",
    },
    plugin_type="fedglad.distillation.features.base:Features",
)

OBJECTIVES = Registry(
    "objective",
    {
        "ridge": "fedglad.distillation.objectives.ridge:Ridge",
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
        "scaffold": "fedglad.federation.methods.scaffold:Scaffold",
        "feddm": "fedglad.federation.methods.feddm:FedDM",
        "fedaf": "fedglad.federation.methods.fedaf:FedAF",
        "feddg": "fedglad.federation.methods.feddg:FedDG",
    },
    plugin_type="fedglad.federation.methods.base:Method",
)

DEFAULT_OBJECTIVE = "ridge"
CLIENT_FIT_DEFAULTS: dict[str, Any] = {
    "features": "blend",
    "blend": (0.5, 1.0),
    "iterations": 40,
    "distil_every": 3,
    "start_steps": 6,
    "latent_optimizer": "adam",
    "lr_g": 1e-4,
}
"""Where the defaults differ under any other objective, by which each client fits a set of its own."""

_IMAGES_ONLY: dict[str, Any] = {"distil_every": 1, "server_epochs": 30, "lr_server": 0.02}
METHOD_DEFAULTS: dict[str, dict[str, Any]] = {
    "feddm": _IMAGES_ONLY | {"objective": "dm", "features": "perturbed", "reference": "global"},
    "fedaf": _IMAGES_ONLY
    | {"objective": "dm", "features": "blend", "blend": (0.9, 0.9), "reference": "global"},
    "feddg": _IMAGES_ONLY | {"objective": "mtt", "pix_init": "noise"},
}
"""Where a method's own defaults differ from the general ones."""
