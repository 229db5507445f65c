"""A silo scores the server's models on its own test data."""

from dataclasses import replace

import numpy as np

from fedglad.core.records import Record
from fedglad.data.dataset import Site, Split
from fedglad.evaluation.alone import score_alone
from fedglad.evaluation.comparison import Comparison
from fedglad.evaluation.metrics import Metrics
from fedglad.evaluation.sites import ALONE, COLUMNS, GLOBAL
from fedglad.evaluation.tables import BALANCED, SYNTHETIC
from fedglad.events import Listener, Notice, ignore
from fedglad.runs.distill.plan import Plan
from fedglad.training.examples import RealExamples


def score_models(plan: Plan, test: Split, models: Record, listener: Listener) -> dict[str, Metrics]:
    """The scores that the server may hear. The operator is shown them all."""
    site = Site("own", np.arange(len(plan.training_data)), np.arange(len(test)))
    examples = RealExamples.of(test, plan.training_data.normalisation)
    evaluator = replace(plan.evaluator, validation=None, test=examples, sites=(site,))
    scores = {
        name: evaluator.test_scores(plan.context.network(models.parts[name]))["sites"][site.name]
        for name in (GLOBAL, SYNTHETIC)
        if name in models.parts
    }
    if models.values.get(ALONE):
        scores[ALONE] = score_alone(Comparison(evaluator, ignore))[site.name]
    told = ", ".join(
        f"{COLUMNS[name].lower()} {own['accuracy']:.1%} ({own[BALANCED]:.1%} balanced)"
        for name, own in scores.items()
    )
    private = plan.settings.privacy.epsilon is not None
    fate = "The run is private, so these stay here." if private else "The server is told these."
    listener(Notice(f"On this site's {len(test):,} test images: {told}. {fate}"))
    return {} if private else scores
