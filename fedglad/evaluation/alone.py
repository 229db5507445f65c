"""What each site would get without the others: the model S, trained on that site's images only."""

import math
from dataclasses import replace

from fedglad.core.records import Record
from fedglad.evaluation import tuning
from fedglad.evaluation.comparison import Comparison
from fedglad.evaluation.evaluator import Evaluator, trial
from fedglad.evaluation.metrics import Metrics
from fedglad.evaluation.probe import LinearProbe, is_frozen
from fedglad.training.trainer import Recipe

EPOCHS, FEWEST_STEPS = 30, 300
MAX_SITES = 32
"""With more, none is trained alone."""


def alone_recipe(evaluator: Evaluator, examples: int) -> Recipe:
    """That of an evaluation, but shorter: real data needs fewer passes than a set."""
    recipe = replace(evaluator.recipe(evaluator.model, examples), **tuning.untuned(evaluator)._asdict())
    epochs = max(EPOCHS, math.ceil(FEWEST_STEPS / math.ceil(examples / recipe.batch_size)))
    return replace(recipe, epochs=min(recipe.epochs, epochs))


def lone_sizes(evaluator: Evaluator) -> dict[int, int]:
    """The training images of each site that has both splits, by its place among the sites."""
    tested = (place for place, site in enumerate(evaluator.sites) if len(site.test))
    sizes = {place: len(evaluator.training_of(evaluator.sites[place])) for place in tested}
    return {place: size for place, size in sizes.items() if size and len(sizes) <= MAX_SITES}


def score_alone(comparison: Comparison) -> dict[str, Metrics]:
    """Each site's accuracies on its own test data."""
    evaluator, model, jobs, costs = comparison.evaluator, comparison.evaluator.model, {}, []
    for place, size in lone_sizes(evaluator).items():
        recipe = LinearProbe.for_real_data(size) if is_frozen(model) else alone_recipe(evaluator, size)
        job = trial(model, recipe, 0, None, real=True)
        jobs[evaluator.sites[place].name] = job | Record(values={"site": place})
        costs.append(float(recipe.steps(size)))
    answers = comparison.run_trials(list(jobs.values()), costs, "Training each site alone")
    return {name: scores["sites"][name] for name, scores in zip(jobs, answers, strict=True)}
