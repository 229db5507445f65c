"""A run's measurements and results, as lines of text."""

import shlex
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fedglad.evaluation.sites import site_lines
from fedglad.evaluation.tables import BALANCED, at_most, evaluation_lines
from fedglad.events import Measurement
from fedglad.runs.estimate import size
from fedglad.runs.folder import RunFolder

HELD_OUT = ("validation", "test")


def measurement_line(measurement: Measurement) -> str | None:
    """Those of single evaluations are left to the table at the end."""
    line = {"round": _round_line, "epoch": _epoch_line}.get(measurement.name)
    return line(measurement.values) if line else None


def _round_line(values: dict[str, Any]) -> str:
    scored = "no test data"
    for label, score in list(values["accuracy"].items())[:1]:
        split = "test" if score["validation"] is None else "validation"
        scored = f"{label} {score[split]:.1%} on {split} data"
    images = f", {values['synthetic_images']:,} synthetic images" if values["synthetic_images"] else ""
    spent = f", ε = {at_most(values['epsilon'])} so far" if "epsilon" in values else ""
    return f"Round {values['round']}: {scored}{images}{spent}"


def _epoch_line(values: dict[str, Any]) -> str:
    """The losses and accuracies among a task's figures, any kept fraction below 1, and ε."""
    figures = [
        f"{name.replace('_', ' ')} {_shown(name, value)}"
        for name, value in values.items()
        if isinstance(value, float)
        and (name.endswith(("loss", "accuracy")) or ("keep" in name and value < 1))
    ]
    for split in filter(values.get, HELD_OUT):
        name = "accuracy" if "accuracy" in values[split] else next(iter(values[split]))
        title = split if name == "accuracy" else f"{split} {name.replace('_', ' ')}"
        figures.append(f"{title} {_shown(name, values[split][name])}")
    if values.get("epsilon") is not None:
        figures.append(f"ε {at_most(values['epsilon'])}")
    return f"Epoch {values['epoch']}, step {values['step']:,}: {', '.join(figures)}"


def distillation_lines(folder: Path) -> list[str]:
    summary = RunFolder(folder).read_full_summary()
    lines = [
        f"Server's {label}: {accuracy:.1%} on test data"
        for label, accuracy in summary["server_models"].items()
    ]
    if lines:  # a private run's scores may have stayed behind when its folder was shared
        score = f"{summary['global_accuracy']:.1%} on test data"
        if summary.get("figure") == BALANCED:
            balanced = summary["global_balanced_accuracy"]
            score = f"{balanced:.1%} balanced accuracy ({score}, which is imbalanced)"
        lines[0] = f"Global model ({summary['global_model']}): {score}"
    lines.append(f"Uploaded: {size(summary['upload_bytes'])}")
    if stored := summary.get("stored_bytes"):
        lines.append(f"Set: {summary['synthetic_images']:,} images, from {stored / 1e6:.2f} MB of parameters")
    if fit := (summary["synthetic_set"] or {}).get("fit"):
        scores = (
            f"{score:.1%} at step {step}" for step, score in zip(fit["steps"], fit["validation"], strict=True)
        )
        lines.append(f"Its fit validated at {', '.join(scores)}. Step {fit['kept']} is kept.")
    if privacy := summary["privacy"]:
        lines.append(
            f"Spent: ε = {at_most(privacy['epsilon'])} at δ = {privacy['delta']:g}, the most of any client"
        )
    if absences := Counter(absence["name"] for absence in summary["left_out"]):
        counted = (
            f"{name} ({count} of {summary['rounds']} rounds)" for name, count in absences.most_common(10)
        )
        lines.append(f"Left out: {', '.join(counted)}{', ...' * (len(absences) > 10)}")
    if summary["evaluation"]:
        lines += ["", *evaluation_lines(summary["evaluation"], summary["synthetic_images"])]
    lines += site_lines(summary.get("sites", {}))
    lines += ["", f"Run folder  {folder}", f"Summary     {folder / 'summary.json'}"]
    if (report := folder / "report.html").exists():
        lines += [f"Report      {report}"]
    if summary["privacy"]:
        lines += [f"Do not share {RunFolder(folder).outside}: ε does not cover it."]
    if summary["synthetic_images"]:
        lines += [f"Tensors     {folder / 'images_best.pt'}"]
        if (picture := folder / "images_best.png").exists():
            lines += [f"Picture     {picture}"]
        lines += [f"To export   fedglad export {shlex.quote(str(folder))} --out synthetic.npz"]
    return lines


def training_lines(folder: Path) -> Iterator[str]:
    summary = RunFolder(folder).read_full_summary()
    if summary["seconds"] is not None:  # a private run's may have stayed behind when its folder was shared
        yield from _figures(summary)
    yield from _privacy(summary)
    if (full := RunFolder(folder).full_summary).is_file():
        yield f"Do not share {full.parent}: ε does not cover it."
    if (grid := folder / "samples.png").is_file():
        yield f"Samples   {grid}"
    if summary["task"] == "ddpm":
        yield f"For more  fedglad sample {shlex.quote(str(folder))} --seed 1"
    yield f"Wrote {folder / summary['file']} and summary.json"


def _figures(summary: dict[str, Any]) -> Iterator[str]:
    tested = f"on {summary['data']['test_images']:,} test images"
    if "attributes" in summary:
        yield f"Accuracy  {summary['accuracy']:.2%} {tested}, the mean over attributes"
        yield f"Baseline  {summary['majority_accuracy']:.2%} by always giving each one's commoner answer"
    elif "accuracy" in summary:
        yield f"Accuracy  {summary['accuracy']:.2%} {tested}"
    elif "test_loss" in summary:
        yield f"Loss      {summary['test_loss']:.4f} {tested}"
    yield "Seconds   " + ", ".join(f"{phase} {seconds:.1f}" for phase, seconds in summary["seconds"].items())


def _shown(name: str, value: float | None) -> str:
    if value is None:
        return "not finite"
    return (
        f"{value:.1%}" if name.endswith("accuracy") else f"{value:.0%}" if "keep" in name else f"{value:.3f}"
    )


def _privacy(summary: dict[str, Any]) -> Iterator[str]:
    privacy, inherited = summary["privacy"], (summary["synthetic_set"] or {}).get("privacy")
    if inherited:
        yield f"Privacy   that of the set: ε = {at_most(inherited['epsilon'])} at δ = {inherited['delta']:g}"
        if summary["task"] == "gan":
            yield "          It does not cover what the generator had seen before."
    elif privacy is None:
        cause = "without --epsilon, " * (summary["task"] == "classify")
        yield f"Privacy   none: {cause}the weights can reveal training examples"
    elif not privacy["guarantee"]:
        yield f"Privacy   NO guarantee: {privacy['no_guarantee_because']}"
    else:
        yield f"Privacy   ε = {at_most(privacy['epsilon'])} at δ = {privacy['delta']:g}"
        for block in privacy["blocks"]:
            yield f"Block {block['block']:<3} ε = {at_most(block['epsilon'])}, all jobs in {block['ledger']}"
