"""The figures of a classifier on real data, and their summary over repeats."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fedglad.config.evaluation import RECALL_OF
from fedglad.core.errors import InputError, suggestion
from fedglad.data.source import some

Marks = dict[str, Any]
"""One network's `Figures` as JSON, under "test" and "validation". The latter is None without such data."""


@dataclass(frozen=True)
class Figures:
    accuracy: float
    balanced_accuracy: float
    """The mean recall of the classes that occur."""
    auroc: float | None
    """Each class against the rest, averaged over those that occur. None if only one does."""
    recall: list[float | None]
    """By class. None for one that does not occur."""


def measure(logits: Tensor, labels: Tensor) -> Figures:
    logits, labels = logits.cpu(), labels.cpu()
    right = logits.argmax(1) == labels
    counts, hits = (torch.bincount(x, minlength=logits.shape[1]).tolist() for x in (labels, labels[right]))
    recall = [hit / count if count else None for hit, count in zip(hits, counts, strict=True)]
    # Logarithms in double precision, since the probabilities of a confident network all round to 1.
    confidence = logits.double().nan_to_num().log_softmax(1)
    areas = [
        _area(confidence[:, k], labels == k) for k, count in enumerate(counts) if 0 < count < len(labels)
    ]
    balanced = statistics.fmean(value for value in recall if value is not None)
    return Figures(sum(hits) / len(labels), balanced, _mean(areas), recall)


def _area(scores: Tensor, positive: Tensor) -> float:
    """The chance that a positive outscores a negative, with a tie as half (Mann and Whitney's U)."""
    negatives, positives = scores[~positive].sort().values, scores[positive]
    below = sum(int(torch.searchsorted(negatives, positives, right=right).sum()) for right in (False, True))
    return below / (2 * len(negatives) * len(positives))


def summarise(repeats: Sequence[Marks]) -> dict[str, Any]:
    """Test accuracy's mean, sample deviation and count, with the other test figures beside it."""
    tests = [marks["test"] for marks in repeats]
    return {
        **_spread([test["accuracy"] for test in tests]),
        "runs": len(tests),
        "validation_mean": merit(repeats, "accuracy", ()),
        "accuracies": [test["accuracy"] for test in tests],
        "balanced_accuracy": _spread([test["balanced_accuracy"] for test in tests]),
        "auroc": None if tests[0]["auroc"] is None else _spread([test["auroc"] for test in tests]),
        "recall": [_mean(values) for values in zip(*(test["recall"] for test in tests), strict=True)],
    }


def merit(repeats: Sequence[Marks], figure: str, classes: Sequence[str]) -> float | None:
    """The mean on validation data of a figure that --best-by names. None if there is no such figure."""
    return _mean([_pick(marks["validation"], figure, classes) for marks in repeats if marks["validation"]])


def check_figure(figure: str | None, classes: Sequence[str]) -> None:
    if figure and figure.startswith(RECALL_OF) and (name := figure.removeprefix(RECALL_OF)) not in classes:
        raise InputError(
            f"--best-by names the class {name!r}, which the data lacks.{suggestion(name, classes)} "
            f"Choose from: {some(classes)}."
        )


def _pick(figures: dict[str, Any], figure: str, classes: Sequence[str]) -> float | None:
    if figure.startswith(RECALL_OF):
        return figures["recall"][classes.index(figure.removeprefix(RECALL_OF))]
    if figure == "worst-recall":
        return min(value for value in figures["recall"] if value is not None)
    return figures[figure.replace("-", "_")]


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None


def _spread(values: Sequence[float]) -> dict[str, float | None]:
    """One run has no deviation."""
    return {"mean": statistics.fmean(values), "std": statistics.stdev(values) if len(values) > 1 else None}
