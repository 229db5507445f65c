"""What a synthetic set, or a model's loss, says about who was in the training data."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fedglad.audit import plots
from fedglad.audit.membership import attack
from fedglad.audit.neighbours import COPY_RATIO, copy_ratios, like, nearness, pictures_of
from fedglad.audit.subjects import Subject
from fedglad.compute import Compute
from fedglad.files import write_csv
from fedglad.models.network import Network
from fedglad.runs.grids import save_grid
from fedglad.training.examples import ImageSet, RealExamples
from fedglad.training.inference import predict

PAIRS_ACROSS = 8
PAIRS_A_SHEET = 256
_BATCH = 128


def audit_set(subject: Subject, images: ImageSet, out: Path) -> dict[str, Any]:
    members, classes = subject.members, subject.dataset.classes
    pictures = pictures_of(images, members.normalisation)
    inside, outside = nearness(pictures, [members]), nearness(pictures, subject.non_members)
    ratios = copy_ratios(inside, outside)
    order = ratios.argsort(stable=True)
    labels, real_labels, rows = images.class_ids.tolist(), inside.classes.tolist(), members.indices.tolist()
    header = ["image", "tile", "class", "nearest_row", "its_class", "distance", "non_member_distance", "copy"]
    table = [
        [
            *divmod(i, images.tiles),
            classes[labels[i]],
            rows[nearest := int(inside.nearest_real[i])],
            classes[real_labels[nearest]],
            float(inside.to_real[i]),
            float(outside.to_real[i]),
            int(ratios[i] < COPY_RATIO),
        ]
        for i in order.tolist()
    ]
    write_csv(out / "nearest.csv", [header, *table])
    for sheet, shown in enumerate(order.split(PAIRS_A_SHEET), start=1):
        _save_pairs(out / f"nearest_{sheet:03d}.png", pictures[shown], members, inside.nearest_real[shown])
    distances = {"members": inside.to_set[:, 0], "non_members": outside.to_set[:, 0]}
    plots.save_distances(out / "distances.png", distances)
    return {
        "pictures": len(pictures),
        "copies": int((ratios < COPY_RATIO).sum()),
        "distances": {group: _quantiles(values) for group, values in distances.items()},
        "membership": _attack(inside.scores(), inside.classes, outside.scores(), outside.classes),
    }


def audit_model(subject: Subject, network: Network) -> dict[str, Any] | None:
    """The attack of Yeom et al. (2018): an example with a low loss is taken for a member."""
    compute = Compute(subject.members.normalisation.mean.device)

    def scored(groups: list[RealExamples]) -> tuple[Tensor, Tensor]:
        logits, labels = zip(*(predict(network, group, _BATCH, compute) for group in groups), strict=True)
        classes = torch.cat(labels).cpu()
        return -F.cross_entropy(torch.cat(logits).cpu().double(), classes, reduction="none"), classes

    return _attack(*scored([subject.members]), *scored(subject.non_members))


def _attack(
    inside: Tensor, inside_classes: Tensor, outside: Tensor, outside_classes: Tensor
) -> dict[str, Any] | None:
    scores, classes = torch.cat([inside, outside]), torch.cat([inside_classes, outside_classes])
    result = attack(scores.numpy(), (torch.arange(len(scores)) < len(inside)).numpy(), classes.numpy())
    return None if result is None else asdict(result)


def _save_pairs(path: Path, pictures: Tensor, members: RealExamples, nearest: Tensor) -> None:
    real = like(pictures, members.batch(nearest)[0], members.normalisation)
    save_grid(torch.stack([pictures, real], 1).flatten(0, 1), path, 2 * min(PAIRS_ACROSS, len(pictures)))


def _quantiles(distances: Tensor) -> dict[str, float]:
    ordered = distances.sort().values
    places = {"min": 0, "first_percentile": len(ordered) // 100, "median": len(ordered) // 2}
    return {name: float(ordered[place]) for name, place in places.items()}
