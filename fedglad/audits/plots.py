"""The audit's two plots."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from torch import Tensor

from fedglad.audits.sensitivity import Figures
from fedglad.core.files import atomic_path

TITLES = {
    "clipped_norm": "Clipped gradient norm",
    "sum_sensitivity": "Sensitivity, sum",
    "mean_sensitivity": "Sensitivity, mean",
    "step_cost": "Cost of a step, ε at α = {order}",
    "renyi_sum": "Rényi sensitivity, sum",
    "renyi_mean": "Rényi sensitivity, mean",
}


def save_sensitivities(
    path: Path, measured: Mapping[int, Figures], worst: Mapping[str, float | None], unit: str, order: int
) -> None:
    """For each figure, the examples from lowest to highest, with a curve for each checkpoint."""
    figure = Figure(figsize=(12, 6.4), layout="constrained")
    for axes, (name, title) in zip(figure.subplots(2, 3).flat, TITLES.items(), strict=True):
        for number, figures in measured.items():
            values = figures[name].sort().values.numpy()
            marker = "." if len(values) < 50 else ""
            axes.plot(np.linspace(0, 100, len(values)), values, marker=marker, label=f"{unit} {number}")
        if (bound := worst.get(name)) is not None:
            axes.axhline(bound, color="black", linestyle="--", linewidth=1, label="worst case")
            axes.set_ylim(0, 1.05 * bound or None)
        axes.set(title=title.format(order=order), xlabel="percentile of the examples")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right upper", frameon=False)
    _save(figure, path)


def save_distances(path: Path, distances: Mapping[str, Tensor]) -> None:
    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes, top = figure.subplots(), max(float(values.max()) for values in distances.values())
    for side, values in distances.items():
        weights, label = np.full(len(values), 1 / len(values)), side.replace("_", "-")
        axes.hist(
            values.numpy(), 60, range=(0, top or 1), weights=weights, histtype="step", log=True, label=label
        )
    axes.set(xlabel="distance to the nearest synthetic image", ylabel="share of the real images")
    axes.legend(frameon=False)
    _save(figure, path)


def _save(figure: Figure, path: Path) -> None:
    with atomic_path(path) as scratch:
        figure.savefig(scratch, format="png", dpi=110)
