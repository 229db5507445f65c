"""A finished distillation, read back from its folder."""

import torch

from fedglad.evaluation.sites import site_rows
from fedglad.evaluation.tables import evaluation_rows
from fedglad.federation.checkpoints import stored_state
from fedglad.runs.distill.plan import Plan
from fedglad.runs.folder import RunFolder
from fedglad.runs.result import Classifier, Result, existing
from fedglad.runs.sets import SetStore
from fedglad.training.examples import Normalisation


def result_of(plan: Plan, folder: RunFolder) -> Result:
    summary, dataset, context = folder.read_summary(), plan.dataset, plan.context
    images, labels = torch.empty(0, *context.shape), torch.empty(0).long()
    if summary["synthetic_set"]:
        best = SetStore(folder.path).load(summary["synthetic_set"]["best_round"]).images
        images, labels = Normalisation(dataset.mean, dataset.std).undo(best.images), best.labels
    state = stored_state(folder.checkpoints, summary["rounds"], None)
    weights = state.parts.get(f"model/{context.model.label}")  # the checkpoints may have been deleted
    rounds = [
        {"round": line["round"]}
        | line["accuracy"].get(context.model.label, {})
        | {key: line[key] for key in ("synthetic_images", "upload_bytes", "epsilon") if key in line}
        for line in folder.measurements("round")
    ]
    return Result(
        summary,
        folder.path,
        list(dataset.classes),
        {
            "rounds": rounds,
            "evaluation": evaluation_rows(summary["evaluation"]),
            "sites": site_rows(summary.get("sites", {})),
        },
        existing(folder.path, "summary.json", "report.html", "images_best.pt", "images_best.png"),
        Classifier(context.network(weights), dataset.mean, dataset.std) if weights else None,
        images.clamp(0, 1) if plan.settings.prior.clamp else images,
        labels,
    )
