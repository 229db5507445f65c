"""Uploads of the right form that lie so far from the others that they would wreck an average."""

import math
from collections.abc import Sequence
from statistics import median_high, median_low

import torch

from fedglad.core.records import Tensors
from fedglad.federation.messages import Request, Upload

STEPPED = frozenset({"weights", "generator"})
"""Parts that are measured from the request's, if it has them."""
FAR = 100
FAR_STEP, LONG_STEP = 30, 5
"""A step must also be long beside the weights themselves: where clients that hold one class hardly move, an
honest one that holds several is far from them all. With FedAvg at β 0.01, honest steps reached 5.7 times the
others' median."""


def outliers(request: Request, uploads: Sequence[Upload]) -> dict[int, str]:
    """Why each such client is left out. It takes a majority of sound uploads, or one of two."""
    found = {}
    for part in {part: None for upload in uploads for part in upload.content.parts}:
        start = request.content.parts.get(part, {}) if part in STEPPED else {}
        far, floor = (FAR_STEP, LONG_STEP * _magnitude(start, {})) if start else (FAR, 0.0)
        measured = [(one, _magnitude(one.content.parts.get(part, {}), start)) for one in uploads]
        if len(measured := [(one, magnitude) for one, magnitude in measured if magnitude]) < 2:
            continue
        floor = max(floor, far * median_low(magnitude for _, magnitude in measured))
        for upload, magnitude in measured:
            if magnitude > floor and magnitude > far * _usual(upload, measured):
                found[upload.client] = f"its {part} are over {far} times as far out as the others'"
    return found


def _usual(upload: Upload, measured: list[tuple[Upload, float]]) -> float:
    """Sums and steps grow with a client's size and noise shrinks, so the ratio of sizes is allowed for."""
    return median_high(
        magnitude * max(upload.examples / other.examples, other.examples / upload.examples)
        for other, magnitude in measured
        if other is not upload
    )


def _magnitude(tensors: Tensors, start: Tensors) -> float:
    """The root mean square of the floating-point values, less `start`'s. Sets differ in length."""
    floats = {name: x.float() for name, x in tensors.items() if x.is_floating_point() and x.numel()}
    if not floats:
        return 0.0
    norms = [
        (x - start[name] if name in start and start[name].shape == x.shape else x).norm()
        for name, x in floats.items()
    ]
    return float(torch.stack(norms).norm()) / math.sqrt(sum(x.numel() for x in floats.values()))
