"""A finished training, read back from its folder."""

from typing import Any

import safetensors.torch

from fedglad.events import ignore
from fedglad.runs.folder import RunFolder
from fedglad.runs.result import Classifier, Result, existing
from fedglad.runs.schemas import UNPACKING_ERRORS, fitting_together
from fedglad.training.tasks.classifier import Classification, starting_network
from fedglad.training.tasks.plan import TrainingPlan


def result_of(plan: TrainingPlan[Any], folder: RunFolder) -> Result:
    summary, dataset, model = folder.read_summary(), plan.dataset, None
    if (weights := folder.path / Classification.file).is_file():
        network = starting_network(plan, ignore)
        with fitting_together(folder.path, safetensors.SafetensorError, *UNPACKING_ERRORS):
            network.load_state_dict(safetensors.torch.load_file(weights))
        model = Classifier(network, dataset.mean, dataset.std)
    epochs = [_row(line, plan) for line in folder.measurements("epoch")]
    files = existing(folder.path, str(summary.get("file")), "summary.json", "samples.png")
    return Result(summary, folder.path, list(dataset.classes), {"epochs": epochs}, files, model)


def _row(line: dict[str, Any], plan: TrainingPlan[Any]) -> dict[str, Any]:
    own = {key: x for key, x in line.items() if isinstance(x, int | float) and key != "format"}
    return own | {f"{split}_{key}": x for split in plan.held_out for key, x in line.get(split, {}).items()}
