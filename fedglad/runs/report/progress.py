"""Runs' rounds as charts: accuracy against rounds and against bytes, and the privacy spent."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, cycle, product

from fedglad.runs.report.charts import COLOURS, Chart, Curve
from fedglad.runs.report.records import RunRecord

MOST_CURVES = 2 * len(COLOURS)
LOGARITHMIC_RATIO = 20
"""When one run uploads this many times as much as another, a linear axis would hide the smaller."""


def of_run(run: RunRecord) -> list[Chart]:
    """Every model that the server trains, and each round's set if those were evaluated."""
    if len(run.rounds) == 1 and len(run.summary["server_models"]) == 1:  # a lone point, which the tiles give
        return []
    model, curves, colours = run.summary["global_model"], [], cycle(COLOURS)
    for label in run.summary["server_models"]:
        name = "Global model" if label == model else f"Server's {label}"
        curves.append(Curve(f"{name}, test", _accuracies(run, label, "test"), next(colours)))
    validation = _accuracies(run, model, "validation")
    curves.insert(1, Curve("Global model, validation", validation, COLOURS[0], dashed=True))
    if len(run.evaluations) > 1:
        colour = next(colours)
        for split, key in (("test", "mean"), ("validation", "validation_mean")):
            points = [
                (event["round"], 100 * event[key]) for event in run.evaluations if event.get(key) is not None
            ]
            curves.append(Curve(f"Trained on the round's set, {split}", points, colour, split != "test"))
    return _against_rounds_and_bytes([(run, curve) for curve in curves], "Accuracy, %")


def of_runs(runs: Sequence[RunRecord]) -> list[Chart]:
    curves = [
        (run, Curve(run.name, _accuracies(run, run.summary["global_model"], "test"), colour, dashed))
        for run, (dashed, colour) in zip(runs, product((False, True), COLOURS), strict=False)
    ]
    return _against_rounds_and_bytes(curves, "Global model's test accuracy, %")


def spending(run: RunRecord) -> Chart | None:
    points = [(event["round"], event["epsilon"]) for event in run.rounds if event.get("epsilon") is not None]
    curve = Curve("The client that has spent most", [(0, 0), *points], COLOURS[0])
    return Chart([curve], "Round", "ε spent", whole_x=True) if points else None


def _accuracies(run: RunRecord, model: str, split: str) -> list[tuple[float, float]]:
    scores = ((event["round"], event["accuracy"].get(model, {}).get(split)) for event in run.rounds)
    return [(number, 100 * score) for number, score in scores if score is not None]


def _against_rounds_and_bytes(curves: list[tuple[RunRecord, Curve]], title: str) -> list[Chart]:
    if not (curves := [(run, curve) for run, curve in curves if curve.points]):
        return []
    by_bytes = []
    for run, curve in curves:
        totals = accumulate(event["upload_bytes"] / 1e6 for event in run.rounds)
        sent = {event["round"]: total for event, total in zip(run.rounds, totals, strict=True)}
        by_bytes.append(replace(curve, points=[(sent[x], y) for x, y in curve.points if x in sent]))
    first = min(curve.points[0][0] for curve in by_bytes)
    totals_sent = [run.summary["upload_bytes"] for run, _ in curves]
    logarithmic = first > 0 and max(totals_sent) > LOGARITHMIC_RATIO * min(totals_sent)
    return [
        Chart([curve for _, curve in curves], "Round", title, whole_x=True),
        Chart(by_bytes, "Uploaded by all clients, MB", title, log_x=logarithmic),
    ]
