"""A run's figures, and the conditions that must agree before runs are ranked. It needs no torch."""

from collections.abc import Sequence
from typing import Any

from fedglad.evaluation.sites import site_figures
from fedglad.evaluation.tables import GAPS, SETS, SYNTHETIC, at_most

STORAGE_TOLERANCE = 0.02
"""Sets that share a --budget fall short of it by a few images each, and still count as alike."""

_ACCURACIES = ("global_accuracy", "global_balanced_accuracy")
_COSTS = ("synthetic_images", "stored_bytes", "upload_bytes", "rounds")

Summary = dict[str, Any]


def figures(summary: Summary) -> dict[str, float]:
    """The numbers of summary.json, flat. An architecture's are called "LABEL/synthetic" and so on."""
    found = {name: summary.get(name) for name in (*_ACCURACIES, *_COSTS)}
    found["epsilon"] = (summary["privacy"] or {}).get("epsilon")
    found |= site_figures(summary.get("sites", {}))
    for label, row in summary["evaluation"].items():
        found |= {f"{label}/{name}": row[name]["mean"] for name in SETS if name in row}
        found |= {f"{label}/{name}": row.get(name) for name in GAPS}
        for name in ("balanced_accuracy", "auroc"):
            found[f"{label}/{name}"] = (row[SYNTHETIC].get(name) or {}).get("mean")
    return {name: value for name, value in found.items() if value is not None}


def differences(summaries: Sequence[Summary]) -> list[dict[str, str]]:
    """How each run differs from the first that it can be compared with, as a phrase for each aspect."""
    with_sets = [summary for summary in summaries if summary["synthetic_images"]]
    rows = {label: row for summary in reversed(summaries) for label, row in summary["evaluation"].items()}
    found = []
    for summary in summaries:
        phrases = {"data": _data(summary, summaries[0]), "recipe": _recipes(summary, rows)}
        if summary["synthetic_images"]:
            phrases["labels"] = _unlike(_labels(summary), _labels(with_sets[0]))
            phrases["storage"] = _storage(summary, with_sets[0])
        phrases["privacy"] = _unlike(guarantee(summary), guarantee(summaries[0]))
        found.append({aspect: phrase for aspect, phrase in phrases.items() if phrase})
    return found


def guarantee(summary: Summary) -> str:
    privacy = summary["privacy"]
    return f"ε {at_most(privacy['epsilon'], 2)} at δ {privacy['delta']:g}" if privacy else "no privacy"


def _unlike(own: str, first: str) -> str:
    return "" if own == first else f"{own}, {'against' if first.startswith('no ') else 'not'} {first}"


def _data(summary: Summary, first: Summary) -> str:
    own, other = summary["data"], first["data"]
    aspects = [name for name in ("classes", "preprocessing") if own[name] != other[name]]
    return _unlike(own["name"], other["name"]) or " and ".join(f"other {name}" for name in aspects)


def _labels(summary: Summary) -> str:
    return "soft labels" if summary["synthetic_set"]["soft_labels"] else "hard labels"


def _storage(summary: Summary, first: Summary) -> str:
    runs = (summary, first)
    counts, tiles = [run["synthetic_images"] for run in runs], [run["synthetic_set"]["tiles"] for run in runs]
    if tiles[0] == tiles[1] and min(counts) >= (1 - STORAGE_TOLERANCE) * max(counts):
        return ""
    return _unlike(
        *(f"{count:,} images" + f" of {n} tiles" * (n > 1) for count, n in zip(counts, tiles, strict=True))
    )


def _recipes(summary: Summary, firsts: dict[str, Any]) -> str:
    """Each ingredient that differs, as it does under the first architecture where it does."""
    phrases: dict[str, str] = {}
    for label, row in summary["evaluation"].items():
        own, first = (entry["recipe"] | {"norm": entry.get("norm")} for entry in (row, firsts[label]))
        for name in own | first:
            if (own.get(name) or None) != (first.get(name) or None):
                phrases.setdefault(name, f"{name.replace('_', ' ')} {own.get(name)}, not {first.get(name)}")
    return "; ".join(phrases.values())
