"""An evaluation in words and tables. It needs no torch."""

from collections.abc import Sequence
from decimal import ROUND_CEILING, Context
from typing import Any

from tabulate import tabulate

from fedglad.config.sparsity import Sparsity

SYNTHETIC, HARD, RANDOM_REAL, INITIAL, FULL = "synthetic", "hard_labels", "random_real", "initial", "full"
HERDING, K_CENTRE, CENTROIDS = CORESETS = "herding", "k_centre", "centroids"
CONTROLS = {RANDOM_REAL: "Random real", HERDING: "Herding", K_CENTRE: "k-centre", CENTROIDS: "Centroids"}
SETS = {SYNTHETIC: "Synthetic", HARD: "Hard labels", **CONTROLS, INITIAL: "Initial", FULL: "Full data"}
REAL_SETS = (*CONTROLS, FULL)
GAPS = {"lead": "Lead", "ior": "IOR", "hlr": "HLR"}
GAP_MEANINGS = {
    "lead": "Lead is synthetic minus the best control of its row.",
    "ior": "IOR is synthetic minus random real: higher is better.",
    "hlr": "HLR is full data minus synthetic with hard labels: lower is better.",
}
BALANCED = "balanced_accuracy"
OTHER_FIGURES = {"balanced_accuracy": "Balanced accuracy", "auroc": "AUROC"}
OPTIMIZERS = {"sgd": "SGD", "adam": "AdamW", "muon": "Muon and AdamW"}
MOST_CLASSES = 30
"""With more, only those with the lowest recall are listed."""

Evaluation = dict[str, dict[str, Any]]
"""Each architecture's row, as summary.json holds it."""


def without_real_data(evaluation: Evaluation) -> Evaluation:
    """What a privacy guarantee covers."""
    return {
        label: {name: value for name, value in row.items() if name not in (*REAL_SETS, *GAPS)}
        for label, row in evaluation.items()
    }


def headline(row: dict[str, Any], name: str = SYNTHETIC) -> dict[str, Any] | None:
    """A set's mean and deviation, of the figure that its row goes by. None if it did not run there."""
    return row[name][BALANCED] if name in row and row.get("figure") == BALANCED else row.get(name)


def figure_words(evaluation: Evaluation) -> str:
    balanced = any(row.get("figure") == BALANCED for row in evaluation.values())
    return "Balanced test accuracy" if balanced else "Test accuracy"


def gaps(row: dict[str, Any], controls_are_soft: bool) -> dict[str, float]:
    """Soft labels count only if the controls have them too."""
    means = {name: figure["mean"] for name in SETS if (figure := headline(row, name))}
    hard, found = means.get(HARD, means[SYNTHETIC]), {}
    if RANDOM_REAL in means:
        own = means[SYNTHETIC] if controls_are_soft else hard
        found = {"lead": own - max(means.get(name, 0) for name in CONTROLS), "ior": own - means[RANDOM_REAL]}
    return found | ({"hlr": means[FULL] - hard} if FULL in means else {})


def lead(row: dict[str, Any]) -> float:
    """Release 0.1.0 had one control, and stored only IOR."""
    return row.get("lead", row["ior"])


def columns(names: dict[str, str], *evaluations: Evaluation) -> dict[str, str]:
    present = {name for evaluation in evaluations for row in evaluation.values() for name in row}
    return {name: title for name, title in names.items() if name in present}


def percent(mean: float | None, std: float | None = None) -> str:
    if mean is None:
        return "–"
    return f"{100 * mean:.1f}" + ("" if std is None else f" ± {100 * std:.1f}")


def spread(figure: dict[str, Any] | None) -> str:
    return percent(figure["mean"], figure["std"]) if figure else percent(None)


def points(gap: float | None) -> str:
    return "–" if gap is None else f"{100 * gap:+.1f}"


def at_most(epsilon: float, digits: int = 3) -> str:
    """Rounded up, so that it never promises more privacy than there is."""
    return f"{float(Context(digits, ROUND_CEILING).create_decimal(str(epsilon))):g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def traits(described: dict[str, Any]) -> list[str]:
    """What makes a set more than so many labelled images."""
    tiles = [f"{described['tiles']} tiles each"] if described["tiles"] > 1 else []
    pool = [f"started from the clients' {pooled:,}"] if (pooled := described.get("condensed_from")) else []
    return [*pool, *tiles, "soft labels" if described["soft_labels"] else "hard labels"]


def verdict(evaluation: Evaluation) -> str:
    """Whether the set is worth more than the best control that ran."""
    outcomes: dict[str, list[str]] = {}
    if not all("ior" in row for row in evaluation.values()):
        return ""
    for label, row in sorted(evaluation.items(), key=lambda item: (lead(item[1]) > 0) - (lead(item[1]) < 0)):
        best = CONTROLS[max(CONTROLS, key=lambda name: (headline(row, name) or {}).get("mean", -1))]
        best = best if best == CONTROLS[K_CENTRE] else best.lower()
        if abs(lead(row)) <= 1e-9:
            opening = f"The synthetic set ties with {best} on"
        else:
            opening = (
                "The synthetic set wins on" if lead(row) > 0 else f"The synthetic set loses to {best} on"
            )
        outcomes.setdefault(opening, []).append(label)
    return " ".join(
        f"{opening} {'every architecture' if len(labels) == len(evaluation) > 1 else ', '.join(labels)}."
        for opening, labels in outcomes.items()
    )


def families(augmentation: str, flip: bool) -> str:
    return "/".join(family for family in augmentation.split("_") if flip or family != "flip") or "none"


def recipe_words(recipe: dict[str, Any]) -> str:
    known = dict(recipe)
    take = known.pop
    adam = (optimizer := take("optimizer")) != "sgd"
    words = [
        f"{counted(take('epochs'), 'epoch')} in batches of {take('batch_size')}",
        f"{OPTIMIZERS[optimizer]} at {take('lr'):g}",
        f"{'β₁' if adam else 'momentum'} {take('momentum'):g}",
        f"weight decay {take('weight_decay'):g}",
        f"{take('warmup'):.0%} warm-up then {'cosine' if take('cosine') else 'constant'}",
    ]
    if (beta2 := take("beta2", None)) and adam:
        words.insert(3, f"β₂ {beta2:g}")
    if not (sparsity := Sparsity(**take("sparsity", {}))).dense:
        words.append(f"sparse backpropagation ({sparsity.flags})")
    if averaging := take("averaging"):
        words.append(f"weights averaged at {averaging:g}")
    words.append(f"augmentation {families(take('augmentation'), take('flip'))}")
    return ", ".join(words + [f"{name} {value}" for name, value in known.items() if value])


def training_words(row: dict[str, Any]) -> str:
    """How an architecture's networks were built and trained."""
    if row["recipe"]["optimizer"] == "lbfgs":
        return f"logistic regression on frozen features, weight decay {row['recipe']['weight_decay']:g}"
    longer = f" (full data: {counted(row[FULL]['recipe']['epochs'], 'epoch')})" if FULL in row else ""
    return f"--norm {row['norm']}, {recipe_words(row['recipe'])}{longer}"


def evaluation_rows(evaluation: Evaluation) -> list[dict[str, Any]]:
    """For each architecture, the mean test figure of the set and of each control."""
    return [
        {"model": label} | {name: figure["mean"] for name in SETS if (figure := headline(row, name))}
        for label, row in evaluation.items()
    ]


def evaluation_lines(evaluation: Evaluation, images: int) -> list[str]:
    """Test accuracy, with the verdict."""
    sets, gaps = columns(SETS, evaluation), columns(GAPS, evaluation)
    rows = [["", *sets.values(), *gaps.values(), "Runs"]]
    for label, row in evaluation.items():
        cells = [spread(headline(row, name)) for name in sets] + [points(row.get(gap)) for gap in gaps]
        rows.append([label, *cells, str(row[SYNTHETIC]["runs"])])
    notes = [*(GAP_MEANINGS[gap] for gap in gaps), verdict(evaluation)]
    if gaps and all(row[SYNTHETIC]["runs"] == 1 for row in evaluation.values()):
        notes.append("One run has no spread, so a small gap may be chance. --num-eval 5 shows it.")
    heading = f"{figure_words(evaluation)} in % of fresh networks trained on {images:,} images:"
    return [heading, *aligned(rows), *filter(None, notes)]


def detail_lines(evaluation: Evaluation, classes: Sequence[str]) -> list[str]:
    """The other figures, and the recipes."""
    sets, lines = columns(SETS, evaluation), []
    for figure, title in OTHER_FIGURES.items():
        rows = [
            [label, *(spread(row.get(name, {}).get(figure)) for name in sets)]
            for label, row in evaluation.items()
        ]
        lines += ["", f"{title} in %:", *aligned([["", *sets.values()], *rows])]
    shown = classes_to_show(evaluation)
    rows = [
        [printable(classes[k]), *(percent(row[SYNTHETIC]["recall"][k]) for row in evaluation.values())]
        for k in shown
    ]
    which = "each class" if len(shown) == len(classes) else f"the {len(shown)} worst classes"
    lines += ["", f"Recall in % of {which}, after the synthetic set:", *aligned([["", *evaluation], *rows])]
    lines += ["", "Recipes, which a set shares with its controls:"]
    return lines + [f"{label}: {training_words(row)}" for label, row in evaluation.items()]


def classes_to_show(evaluation: Evaluation) -> list[int]:
    recall = next(iter(evaluation.values()))[SYNTHETIC]["recall"]
    by_need = sorted(range(len(recall)), key=lambda k: 2 if recall[k] is None else recall[k])
    return sorted(by_need[:MOST_CLASSES])


def printable(name: str) -> str:
    """A name that cannot move a terminal's cursor."""
    return name if name.isprintable() else ascii(name)


def aligned(rows: list[list[str]]) -> list[str]:
    """A table whose first column holds names, and the others numbers."""
    sides = ["left", *["right"] * (len(rows[0]) - 1)]
    return tabulate(rows, tablefmt="plain", colalign=sides, disable_numparse=True).splitlines()
