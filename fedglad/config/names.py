"""The methods and parts of distillation that can be named. Adding one takes its file and a line here."""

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
        "clusters": "fedglad.distillation.objectives.means:ClusterMatching",
        "dm": "fedglad.distillation.objectives.means:DistributionMatching",
        "dc": "fedglad.distillation.objectives.gradients:GradientMatching",
        "mtt": "fedglad.distillation.objectives.trajectories:TrajectoryMatching",
    },
    aliases={"groups": "clusters"},
    plugin_type="fedglad.distillation.objectives.base:Objective",
)

METHODS = Registry(
    "method",
    {
        "fedglad": "fedglad.federation.methods.fedglad:FedGlad",
        "sums": "fedglad.federation.methods.sums:Sums",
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
