"""A finished run's scores on each site's own test data."""

from typing import Any

from fedglad.core.records import Record, Tensors
from fedglad.evaluation.alone import score_alone
from fedglad.evaluation.comparison import Candidate, Comparison
from fedglad.evaluation.sites import ALONE, GLOBAL, Sites, with_scores, with_sets, without_scores, worst_sites
from fedglad.evaluation.tables import SYNTHETIC, Evaluation
from fedglad.federation.engines.base import Engine
from fedglad.training.examples import ImageSet


def score_sites(
    comparison: Comparison, engine: Engine, weights: Tensors, images: ImageSet | None, evaluation: Evaluation
) -> dict[str, Any]:
    """The entries of summary.json, for the global model's `weights`, the set and the set's evaluation."""
    evaluator = comparison.evaluator
    if evaluator.training is None:
        sites = _at_silos(comparison, engine, weights, images)
    else:
        sites = {site.name: {"held_out": site.held_out is not None} for site in evaluator.sites}
        if any(len(site.test) for site in evaluator.sites):
            (network := evaluator.network(evaluator.model, evaluator.seed)).load_state_dict(weights)
            sites = with_scores(sites, GLOBAL, evaluator.model.label, evaluator.test_scores(network)["sites"])
        if evaluator.pool:
            sites = with_scores(sites, ALONE, evaluator.model.label, score_alone(comparison))
        sites = with_sets(sites, evaluation)
    return {"sites": sites, "worst_site": worst_sites(sites)}


def _at_silos(comparison: Comparison, engine: Engine, weights: Tensors, images: ImageSet | None) -> Sites:
    """They build only the global model's architecture, so that is the one that learns the set."""
    evaluator, models = comparison.evaluator, {GLOBAL: weights}
    if images is not None and evaluator.pool:
        models[SYNTHETIC] = comparison.network(Candidate(images), evaluator.model).state_dict()
    answers = engine.score(Record(models, {ALONE: bool(evaluator.pool)}), comparison.listener)
    sites = without_scores(answers)
    for column in (*models, ALONE):
        scores = {name: answer[column] for name, answer in answers.items() if column in answer}
        sites = with_scores(sites, column, evaluator.model.label, scores)
    return sites
