"""What was understood of the data, in words."""

from collections.abc import Sequence

import numpy as np

from fedglad.core.errors import printable
from fedglad.data.source import Role, Source, some

CLASSES_SHOWN = 20

_SPLITS = {Role.TRAIN: "training", Role.VALIDATION: "validation", Role.TEST: "test"}


def describe(
    source: Source, classes: Sequence[str], labels: np.ndarray, clients: Sequence[str], private: bool
) -> str:
    """Of `private` data, nothing is counted."""
    roles = source.roles
    sizes = {name: int((roles == role).sum()) for role, name in _SPLITS.items()}
    splits = [name if private else f"{size:,} {name}" for name, size in sizes.items() if size]
    lines = [f"Read {source.name} as {source.layout}: {', '.join(splits)} images."]
    if clients:
        lines.append(f"{len(clients):,} clients: {some(clients)}.")
    if not source.parts[0].unlabelled:
        counted = labels[roles == roles.min()]
        counts = counted.sum(axis=0) if labels.ndim == 2 else np.bincount(counted, minlength=len(classes))
        listed = [x if private else f"{x} ({count:,})" for x, count in zip(classes, counts, strict=True)]
        kind = "attributes" if labels.ndim == 2 else "classes"
        among = "" if private else f", with their {_SPLITS[Role(roles.min())]} images"
        lines.append(f"{len(classes):,} {kind}{among}: {some(listed, CLASSES_SHOWN)}.")
    return "\n  ".join(map(printable, lines))
