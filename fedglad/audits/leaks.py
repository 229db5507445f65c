"""What a synthetic set, or a model's loss, says about who was in the training data."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fedglad.audits import plots
from fedglad.audits.membership import attack
from fedglad.audits.neighbours import nearest_distances, pictures_of, shrunk_like
from fedglad.audits.targets import AuditTarget
from fedglad.core.compute import Compute
from fedglad.core.files import write_csv
from fedglad.models.network import Network
from fedglad.privacy.copies import CopyDetector
from fedglad.runs.grids import save_grid
from fedglad.training.examples import ImageSet, RealExamples, in_order
from fedglad.training.inference import predict

PAIRS_ACROSS = 8
PAIRS_A_SHEET = 256
_BATCH = 128


def audit_set(target: AuditTarget, images: ImageSet, out: Path) -> dict[str, Any]:
    members, classes = target.members, target.dataset.classes
    pictures = pictures_of(images, members.normalisation)
    inside, outside = nearest_distances(pictures, [members]), nearest_distances(pictures, target.non_members)
    detector = CopyDetector(members.normalisation.undo(batch) for batch, _ in in_order(members, _BATCH))
    found = detector.compare(pictures)
    order, copies = found.ratio.argsort(stable=True), found.copies
    partners = torch.where(copies, found.nearest, inside.nearest_real)
    batches = (members.batch(places)[0] for places in partners.split(_BATCH))
    real = torch.cat([shrunk_like(pictures, batch, members.normalisation).cpu() for batch in batches])
    pairs = torch.stack([pictures.cpu(), real], 1)
    apart = pairs.diff(dim=1).flatten(1).square().mean(1).sqrt()
    labels, real_labels, rows = images.class_ids.tolist(), inside.classes.tolist(), members.indices.tolist()
    header = ["image", "tile", "class", "nearest_row", "its_class", "distance", "non_member_distance", "copy"]
    table = [
        [
            *divmod(i, images.tiles),
            classes[labels[i]],
            rows[partners[i]],
            classes[real_labels[partners[i]]],
            float(apart[i]),
            float(outside.to_real[i]),
            int(copies[i]),
            float(found.ratio[i]),
        ]
        for i in order.tolist()
    ]
    write_csv(out / "nearest.csv", [[*header, "error_ratio"], *table])
    for sheet, shown in enumerate(order.split(PAIRS_A_SHEET), start=1):
        columns = 2 * min(PAIRS_ACROSS, len(shown))
        save_grid(pairs[shown].flatten(0, 1), out / f"nearest_{sheet:03d}.png", columns)
    distances = {"members": inside.to_set[:, 0], "non_members": outside.to_set[:, 0]}
    plots.save_distances(out / "distances.png", distances)
    return {
        "pictures": len(pictures),
        "copies": int(copies.sum()),
        "distances": {side: _quantiles(values) for side, values in distances.items()},
        "membership": _attack(inside.scores(), inside.classes, outside.scores(), outside.classes),
    }


def audit_model(target: AuditTarget, network: Network) -> dict[str, Any] | None:
    """The attack of Yeom et al. (2018): an example with a low loss is taken for a member."""
    compute = Compute(target.members.normalisation.mean.device)

    def scored(splits: list[RealExamples]) -> tuple[Tensor, Tensor]:
        logits, labels = zip(*(predict(network, split, _BATCH, compute) for split in splits), strict=True)
        classes = torch.cat(labels).cpu()
        return -F.cross_entropy(torch.cat(logits).cpu().double(), classes, reduction="none"), classes

    return _attack(*scored([target.members]), *scored(target.non_members))


def _attack(
    inside: Tensor, inside_classes: Tensor, outside: Tensor, outside_classes: Tensor
) -> dict[str, Any] | None:
    scores, classes = torch.cat([inside, outside]), torch.cat([inside_classes, outside_classes])
    result = attack(scores.numpy(), (torch.arange(len(scores)) < len(inside)).numpy(), classes.numpy())
    return None if result is None else asdict(result)


def _quantiles(distances: Tensor) -> dict[str, float]:
    ordered = distances.sort().values
    places = {"min": 0, "first_percentile": len(ordered) // 100, "median": len(ordered) // 2}
    return {name: float(ordered[place]) for name, place in places.items()}
