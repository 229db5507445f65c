"""Runs' rounds as charts: accuracy against rounds and against bytes, and the privacy spent."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from fedglad.runs.report.charts import Chart, Curve, line_chart
from fedglad.runs.report.records import RunRecord

COLOURS = 8
MOST_CURVES = 2 * COLOURS
LOGARITHMIC_RATIO = 20
"""When one run uploads this many times as much as another, a linear axis would hide the smaller."""


def of_run(run: RunRecord) -> list[Chart]:
    """Every model that the server trains, and each round's set if those were evaluated."""
    model, curves = run.summary["global_model"], []
    for colour, label in enumerate(run.summary["server_models"]):
        name = "Global model" if label == model else f"Server's {label}"
        curves.append(Curve(f"{name}, test", _accuracies(run, label, "test"), colour % COLOURS))
    curves.insert(1, Curve("Global model, validation", _accuracies(run, model, "validation"), 0, dashed=True))
    if len(run.evaluations) > 1:
        colour = len(run.summary["server_models"]) % COLOURS
        for split, key in (("test", "mean"), ("validation", "validation_mean")):
            points = [
                (event["round"], 100 * event[key]) for event in run.evaluations if event[key] is not None
            ]
            curves.append(Curve(f"Trained on the round's set, {split}", points, colour, split != "test"))
    return _against_rounds_and_bytes([(run, curve) for curve in curves], "Accuracy, %")


def of_runs(runs: Sequence[RunRecord]) -> list[Chart]:
    curves = [
        (
            run,
            Curve(run.name, _accuracies(run, run.summary["global_model"], "test"), k % COLOURS, k >= COLOURS),
        )
        for k, run in enumerate(runs[:MOST_CURVES])
    ]
    return _against_rounds_and_bytes(curves, "Global model's test accuracy, %")


def spending(run: RunRecord) -> Chart | None:
    points = [(event["round"], event["epsilon"]) for event in run.rounds if event.get("epsilon") is not None]
    curve = Curve("The client that has spent most", [(0, 0), *points], 0)
    return line_chart([curve], "Round", "ε spent", whole_x=True) if points else None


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
    first, totals_sent = (
        min(c.points[0][0] for c in by_bytes),
        [run.summary["upload_bytes"] for run, _ in curves],
    )
    logarithmic = first > 0 and max(totals_sent) > LOGARITHMIC_RATIO * min(totals_sent)
    return [
        line_chart([curve for _, curve in curves], "Round", title, whole_x=True),
        line_chart(by_bytes, "Uploaded by all clients, MB", title, log_x=logarithmic),
    ]
