"""Scores site by site, as summary.json holds them under "sites", and their tables. It needs no torch."""

from collections.abc import Mapping
from itertools import product
from typing import Any

from fedglad.evaluation.tables import BALANCED, SETS, SYNTHETIC, Evaluation, aligned, percent, printable

GLOBAL, ALONE = "global", "alone"
COLUMNS = {GLOBAL: "Global model", ALONE: "Alone", **SETS}
METRICS = {"accuracy": "Accuracy", BALANCED: "Balanced accuracy"}
MAX_ROWS = 30
"""With more sites, a table has only the worst."""

Sites = dict[str, dict[str, Any]]
"""By name: "held_out", and under each of `COLUMNS` that was scored there, the "model" and its `METRICS`."""


def with_scores(sites: Sites, column: str, model: str, scores: Mapping[str, Mapping[str, Any]]) -> Sites:
    return {
        name: site | ({column: {"model": model, **scores[name]}} if name in scores else {})
        for name, site in sites.items()
    }


def with_sets(sites: Sites, evaluation: Evaluation) -> Sites:
    """With the scores of the set and its controls under the first architecture, which has them all."""
    for label, row in list(evaluation.items())[:1]:
        for name in SETS:
            sites = with_scores(sites, name, label, row.get(name, {}).get("sites", {}))
    return sites


def without_scores(sites: Sites) -> Sites:
    return {name: {"held_out": site["held_out"]} for name, site in sites.items()}


def client_name(summary: Mapping[str, Any], client: int) -> str:
    """A client of a simulated division has only a number."""
    names = [name for name, site in summary.get("sites", {}).items() if not site["held_out"]]
    return names[client] if client < len(names) else f"Client {client}"


def site_figures(sites: Sites) -> dict[str, float]:
    """Flat, as "site/NAME/global_accuracy" and "worst_site/synthetic_balanced_accuracy"."""
    found: dict[str, float] = {}
    for column, metric in product(scored(sites), METRICS):
        scores = {name: site[column][metric] for name, site in sites.items() if column in site}
        if len(scores) <= MAX_ROWS:
            found |= {f"site/{name}/{column}_{metric}": score for name, score in scores.items()}
        found[f"worst_site/{column}_{metric}"] = min(scores.values())
    return found


def scored(sites: Sites) -> dict[str, str]:
    """The columns that any site has, with their titles."""
    return {name: title for name, title in COLUMNS.items() if any(name in site for site in sites.values())}


def worst(sites: Sites, column: str, metric: str) -> tuple[float, str]:
    """The lowest score, and whose it is."""
    return min((site[column][metric], name) for name, site in sites.items() if column in site)


def worst_sites(sites: Sites) -> dict[str, dict[str, Any]]:
    """For each column and metric, the "site" that scores lowest and its "score"."""
    return {
        column: {
            metric: dict(zip(("score", "site"), worst(sites, column, metric), strict=True))
            for metric in METRICS
        }
        for column in scored(sites)
    }


def site_rows(sites: Sites) -> list[dict[str, Any]]:
    """A row for each site and what was scored there."""
    return [
        {"site": name, "held_out": site["held_out"], "scored": column, **site[column]}
        for name, site in sites.items()
        for column in COLUMNS
        if column in site
    ]


def site_tables(sites: Sites) -> dict[str, list[list[str]]]:
    """The rows of each metric's table, by its title. A metric that adds nothing is left out."""
    if not (columns := scored(sites)):
        return {}
    tables: dict[str, list[list[str]]] = {}
    for metric, title in METRICS.items():
        scores = {
            name: [site.get(column, {}).get(metric) for column in columns] for name, site in sites.items()
        }
        shown = set(sorted(sites, key=lambda name: (scores[name][0] is None, scores[name][0]))[:MAX_ROWS])
        rows = [["", *columns.values()]]
        for name in filter(shown.__contains__, sites):
            rows.append(
                [printable(name) + " (held out)" * sites[name]["held_out"], *map(percent, scores[name])]
            )
        rows.append(["Worst site", *(percent(worst(sites, column, metric)[0]) for column in columns)])
        if rows not in tables.values():
            tables[title] = rows
    return tables


def site_notes(sites: Sites) -> list[str]:
    """What the columns mean, and who fares worst."""
    columns, notes = scored(sites), []
    for column, subject in ((GLOBAL, "The global model"), (SYNTHETIC, "The set")):
        if column in columns:
            name = worst(sites, column, "accuracy")[1]
            under = f", under {sites[name][column]['model']}," * (column == SYNTHETIC)
            notes.append(f"{subject}{under} is least accurate on {printable(name)}.")
    if ALONE in columns:
        notes.append("Alone is the global model's architecture, trained on that site's images only.")
    return notes + [f"These are the {MAX_ROWS} worst of {len(sites):,} sites."] * (len(sites) > MAX_ROWS)


def site_lines(sites: Sites) -> list[str]:
    lines = []
    for title, rows in site_tables(sites).items():
        lines += ["", f"{title} in % on each site's own test data:", *aligned(rows)]
    return lines and lines + site_notes(sites)
