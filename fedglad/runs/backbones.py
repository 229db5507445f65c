"""What a run records of its pretrained backbones, and its model in the form that users load."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import nn

from fedglad.config.distill import DistillSettings
from fedglad.config.files import read_config
from fedglad.core.errors import InputError
from fedglad.core.files import PathLike, as_path, check_format
from fedglad.models.backbone_network import Pretrained
from fedglad.models.backbones import load_backbone
from fedglad.models.names import ModelSpec
from fedglad.runs.folder import RunFolder
from fedglad.runs.schemas import UNPACKING_ERRORS, fitting_together
from fedglad.runs.tensors import load_tensors
from fedglad.training.examples import Normalisation
from fedglad.training.tasks.state import FORMAT, save_weights

MODEL = "model.safetensors"


def digests(settings: DistillSettings) -> dict[str, str]:
    """Of the weights of every backbone that a run uses, by label."""
    pool = settings.evaluation.pool_specs(settings.network.spec(32))
    specs = [*map(ModelSpec, settings.network.backbone), *pool]
    return {spec.label: load_backbone(spec.name).digest for spec in specs if spec.pretrained}


def check_pool(settings: DistillSettings, recorded: Mapping[str, str]) -> None:
    """Refuse to evaluate under a backbone that has the name, and not the weights, of one that a run used."""
    for spec in settings.evaluation.pool_specs(settings.network.spec(32)):
        if spec.pretrained and spec.label in recorded:
            load_backbone(spec.name).check_digest(recorded[spec.label])


def save_model(network: nn.Module, run: Path, classes: Sequence[str]) -> None:
    if isinstance(network, Pretrained):
        save_weights(network, run / MODEL, network.description(classes))


def load_model(path: PathLike, backbone: PathLike | None = None) -> nn.Module:
    """The classifier of a run with a backbone, from its folder or its model.safetensors.

    It maps N×C×S×S images from 0 to 1 to logits, in the order of its `classes`. Give `backbone` if that
    was a folder, and has moved.
    """
    given = as_path(path)
    file, config = (given / MODEL, RunFolder(given).config) if given.is_dir() else (given, None)
    try:
        with safe_open(file, "pt") as opened:
            stated = json.loads((opened.metadata() or {})["fedglad"])
        label, digest = stated["model"], stated["backbone_sha256"]
    except (OSError, SafetensorError, ValueError, KeyError, TypeError):
        raise InputError(
            f"{file} is missing, damaged or not from a run with --backbone. Give one that has finished."
        ) from None
    check_format(file, stated.get("format"), FORMAT)
    with fitting_together(given, *UNPACKING_ERRORS):
        own = [*(read_config(config)["backbone"] if config and config.is_file() else ()), label][0]
        trunk = load_backbone(str(backbone or own))
        trunk.check_digest(digest)
        model = Pretrained(trunk, len(stated["classes"]), Normalisation([0.0], [1.0]), stated["fine_tune"])
        model.load_state_dict(load_tensors(file, "safetensors"))
    model.classes = tuple(stated["classes"])  # type: ignore[assignment]
    return model.eval()
