"""The settings of `fedglad evaluate`: some of `distill`'s, laid over those that made the set."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from fedglad.config import sparsity
from fedglad.config.data import READING
from fedglad.config.distill import DistillSettings

SOURCE = ("dataset", "data_path", "client_dirs", "groups", "attribute", *READING)
DATA = (*SOURCE, "res", "max_res", "fit", "window", "flip", "holdout", "held_out", "duplicates")
NETWORKS = ("eval_mode", "model", "width", "depth", "norm", "backbone", "fine_tune", "model_options")
RECIPE = (
    *("eval_recipe", "epoch_eval_train", "lr_eval", "batch_train", "dsa_strategy", "flip"),
    *sparsity.NAMES,
)
TRIALS = ("num_eval", "best_by", "batch_test", "coresets", "initial_control", "full_control")
COMPUTE = ("seed", "device", "precision", "jobs")
FLAGS = tuple(dict.fromkeys((*DATA, *NETWORKS, *RECIPE, *TRIALS, *COMPUTE)))
SPACE = ("space", "generator", "layer", "sg_batch", "avg_w", "rand_f", "clamp")
"""Not flags: the initial-images control must start as the run did."""


def relevant(layer: Mapping[str, Any]) -> dict[str, Any]:
    """Leaving the rest out means that a plug-in method or objective need not be loaded."""
    names = {*FLAGS, *SPACE}
    if "evaluation" not in str(layer.get("sparse_in", "evaluation")).lower():  # it is other trainings'
        names.difference_update(sparsity.NAMES)
    return {name: value for name, value in layer.items() if name in names}


def _is_other_data(recorded: Mapping[str, Any], given: Mapping[str, Any]) -> bool:
    """Whether the run's own data is still there, and so has not merely moved."""
    own = recorded.get("client_dirs") or [recorded.get("data_path")]
    paths = [Path(path).resolve() for path in own if path and Path(path).exists()]
    return "data_path" in given and bool(paths) and paths != [Path(given["data_path"]).resolve()]


def evaluation_settings(
    recorded: Mapping[str, Any], given: Mapping[str, Any], plugins: Iterable[str]
) -> DistillSettings:
    dropped = {"best_by"}  # the run has chosen already
    if recorded.get("eval_mode", "").lower() == "none":
        dropped.add("eval_mode")
    if "dataset" in given or "client_dirs" in given:
        dropped.update(SOURCE)
    if _is_other_data(recorded, given):
        dropped.update(READING)
    if "model" in given:
        dropped.update(("width", "depth", "fine_tune"))
    if "backbone" in given:
        dropped.update(("eval_mode", "fine_tune"))
    if "eval_recipe" in given:
        dropped.update(("epoch_eval_train", "lr_eval"))
    if "keep" in given:
        dropped.update(sparsity.NAMES)
    kept = {name: value for name, value in relevant(recorded).items() if name not in dropped}
    kept.setdefault("max_res", DistillSettings.defaults()["max_res"])  # a backbone must not change the side
    settings = DistillSettings.resolve(kept, given, plugins=plugins).but(sparse_in=("evaluation",))
    settings.sparse.check_sparse_epochs({"evaluation": settings.evaluation.evaluation_epochs})
    return settings
