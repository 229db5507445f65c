"""`fedglad audit`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

import fedglad
from fedglad.cli.console import Console
from fedglad.cli.options import GroupedCommand, command_flags
from fedglad.config.audit import AuditSettings
from fedglad.evaluation.tables import aligned, at_most

_FIGURES = {
    "clipped_norm": "Clipped norm",
    "sum_sensitivity": "Sensitivity, sum",
    "mean_sensitivity": "Sensitivity, mean",
    "step_cost": "Cost of a step",
    "renyi_sum": "Rényi sensitivity, sum",
    "renyi_mean": "Rényi sensitivity, mean",
}


@click.command(cls=GroupedCommand, short_help="Measure what a run reveals of its training data.")
@click.argument("path", type=click.Path(path_type=Path), required=False)
@command_flags(AuditSettings, plugins=True)
def audit(path: Path | None, **flags: Any) -> None:
    """Measure what gradients, weights and synthetic images reveal of the training data.

    PATH is the folder of a training or a distillation, an export, or an images_best.pt. The data options are
    needed only where the data has moved, or the set does not name it. With --epsilon in place of PATH, it
    plants canaries in private sums, and gives a lower bound on their ε.
    """
    with Console() as console:
        result = fedglad.audit(path, listener=console, **flags)
    if canaries := result.summary["canaries"]:
        click.echo("\n".join(_canary_lines(canaries)))
    if path is not None:
        click.echo("\n".join(_lines(result.summary)))
        click.echo(
            f"Wrote {result.folder}. It shows real data and is outside any guarantee: do not share it."
        )


def _canary_lines(found: dict[str, Any]) -> Iterator[str]:
    verdict = {
        True: "FLAGGED: the guarantee is broken",
        False: "not flagged",
        None: "no verdict, since ε or δ is too large to test. Try `fedglad audit --epsilon 1`",
    }[found["flagged"]]
    yield f"Private sums, with {found['canaries']:,} canaries: {verdict}"
    yield "  ε is at least {lower_bound:.2f}, with {confidence:.0%} confidence".format(**found)
    claim, reach = at_most(found["claimed_epsilon"]), found["highest_possible"]
    yield f"  The claim is {claim}, and this test can show at most {reach:.1f}"
    yield ""


def _lines(findings: dict[str, Any]) -> Iterator[str]:
    if findings["gradients"]:
        yield from _gradient_lines(findings["gradients"])
    if images := findings["synthetic_set"]:
        yield f"Synthetic set: {images['copies']:,} of {images['pictures']:,} pictures copy a training image."
        rows = [
            [name.replace("_", "-"), *(f"{x:.4f}" for x in row.values())]
            for name, row in images["distances"].items()
        ]
        yield from aligned([["Distance to the set", "Least", "1st percentile", "Median"], *rows])
        yield from _attack_lines("the set", images["membership"], images["copies"] > 0)
    if model := findings["model"]:
        yield from _attack_lines(f"the loss at {model['unit']} {model['at']}", model["membership"], False)
    if guarantee := findings["guarantee"]:
        yield (
            f"ε = {at_most(guarantee['epsilon'])} allows any attack at most "
            f"{guarantee['most_true_positives']:.1%} true positives at 1% false positives."
        )
    else:
        yield "There is no guarantee: an attack that fails here does not show that a stronger one would."


def _gradient_lines(gradients: dict[str, Any]) -> Iterator[str]:
    checkpoints = gradients["checkpoints"]
    assumed = "" if gradients["noise_is_the_runs"] else " (not the run's)"
    yield (
        f"Gradients of {gradients['examples']:,} examples, as mean (worst), at α = {gradients['order']}, "
        f"q = {gradients['rate']:.3g}, σ = {gradients['noise_multiplier']:.3g}{assumed}:"
    )
    rows = [["", *(f"{gradients['unit']} {one['at']}" for one in checkpoints), "Worst case"]]
    for name, title in _FIGURES.items():
        worst = "min" if name.startswith("renyi") else "max"
        cells = [f"{x['mean']:.3g} ({x[worst]:.3g})" if (x := one[name]) else "-" for one in checkpoints]
        bound = gradients["worst_case"].get(name)
        rows.append([title, *cells, "-" if bound is None else f"{bound:.3g}"])
    yield from (*aligned(rows), "")


def _attack_lines(source: str, attack: dict[str, Any] | None, copies: bool) -> Iterator[str]:
    if attack is None:
        yield from (f"Membership from {source}: there are too few images to test.", "")
        return
    verdict = "FLAGGED" if attack["flagged"] else "not flagged"
    verdict += ", but the copies are FLAGGED" * (copies and not attack["flagged"])
    counts = "{members:,} members, {non_members:,} others".format(**attack)
    yield f"Membership from {source} ({counts}): {verdict}"
    yield "  AUC {value:.3f} (95%: {low:.3f} to {high:.3f}); chance is 0.5".format(**attack["auc"])
    if found := attack["true_positives"]:
        yield "  True positives at 1% false: {value:.1%} (95%: {low:.1%} to {high:.1%})".format(**found)
    yield ""
