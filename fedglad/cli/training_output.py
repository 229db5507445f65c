"""What `fedglad train` prints during and after a run."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fedglad.evaluation.tables import at_most
from fedglad.runs.folder import RunFolder

HELD_OUT = ("validation", "test")


def figures_line(values: dict[str, Any], by_step: bool) -> str:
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
    place = f"Step {values['step']:,}" if by_step else f"Epoch {values['epoch']}"
    return f"{place}: {', '.join(figures)}"


def results(summary: dict[str, Any], folder: Path) -> Iterator[str]:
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
