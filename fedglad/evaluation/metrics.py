"""The metrics of a classifier on real data, and their summary over repeats."""

import statistics
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fedglad.config.evaluation import RECALL_OF
from fedglad.core.errors import InputError, suggestion
from fedglad.data.source import some

Metrics = dict[str, Any]
Scores = dict[str, Any]
"""One network's `Metrics` under "test" and "validation", which may be None, and any "sites" by name."""


def accuracies(logits: Tensor, labels: Tensor) -> Metrics:
    """Balanced accuracy is the mean recall of the classes that occur."""
    right = int((logits.argmax(1) == labels).sum())
    return {"accuracy": right / len(labels), "balanced_accuracy": _mean(_recall(logits, labels))}


def measure(logits: Tensor, labels: Tensor) -> Metrics:
    """AUROC is that of each class against the rest, averaged over those that occur."""
    logits, labels = logits.cpu(), labels.cpu()
    # Logarithms in double precision, since the probabilities of a confident network all round to 1.
    confidence, present = logits.double().nan_to_num().log_softmax(1), labels.unique().tolist()
    areas = [_area(confidence[:, k], labels == k) for k in present if len(present) > 1]
    return accuracies(logits, labels) | {"auroc": _mean(areas), "recall": _recall(logits, labels)}


def _recall(logits: Tensor, labels: Tensor) -> list[float | None]:
    right = logits.argmax(1) == labels
    counts, hits = (torch.bincount(x, minlength=logits.shape[1]).tolist() for x in (labels, labels[right]))
    return [hit / count if count else None for hit, count in zip(hits, counts, strict=True)]


def _area(scores: Tensor, positive: Tensor) -> float:
    """The chance that a positive outscores a negative, with a tie as half (Mann and Whitney's U)."""
    negatives, positives = scores[~positive].sort().values, scores[positive]
    below = sum(int(torch.searchsorted(negatives, positives, right=right).sum()) for right in (False, True))
    return below / (2 * len(negatives) * len(positives))


def summarise(repeats: Sequence[Scores]) -> dict[str, Any]:
    """Test accuracy's mean, sample deviation and count, with the other test metrics beside it."""
    tests = [scores["test"] for scores in repeats]
    sites = {
        site: {name: _mean([scores["sites"][site][name] for scores in repeats]) for name in metrics}
        for site, metrics in repeats[0].get("sites", {}).items()
    }
    return {
        **_spread([test["accuracy"] for test in tests]),
        "runs": len(tests),
        "validation_mean": validation_mean(repeats, "accuracy", ()),
        "accuracies": [test["accuracy"] for test in tests],
        "balanced_accuracy": _spread([test["balanced_accuracy"] for test in tests]),
        "auroc": None if tests[0]["auroc"] is None else _spread([test["auroc"] for test in tests]),
        "recall": [_mean(values) for values in zip(*(test["recall"] for test in tests), strict=True)],
    } | ({"sites": sites} if sites else {})


def validation_mean(repeats: Sequence[Scores], figure: str, classes: Sequence[str]) -> float | None:
    """Of a metric that --best-by names. None if the validation data cannot give it."""
    return _mean([_pick(one["validation"], figure, classes) for one in repeats if one["validation"]])


def check_figure(figure: str | None, classes: Sequence[str]) -> None:
    if figure and figure.startswith(RECALL_OF) and (name := figure.removeprefix(RECALL_OF)) not in classes:
        raise InputError(
            f"--best-by names the class {name!r}, which the data lacks.{suggestion(name, classes)} "
            f"Choose from: {some(classes)}."
        )


def _pick(metrics: Metrics, figure: str, classes: Sequence[str]) -> float | None:
    if figure.startswith(RECALL_OF):
        return metrics["recall"][classes.index(figure.removeprefix(RECALL_OF))]
    if figure == "worst-recall":
        return min(value for value in metrics["recall"] if value is not None)
    return metrics[figure.replace("-", "_")]


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None


def _spread(values: Sequence[float]) -> dict[str, float | None]:
    """One run has no deviation."""
    return {"mean": statistics.fmean(values), "std": statistics.stdev(values) if len(values) > 1 else None}
