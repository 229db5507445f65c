"""Train fresh networks on sets, and score them on real data."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from fedglad.evaluation.recipes import evaluation_recipe
from fedglad.federation.context import Context
from fedglad.meter import Meter
from fedglad.models.names import ModelSpec
from fedglad.models.network import Network
from fedglad.training.examples import Examples
from fedglad.training.inference import accuracy
from fedglad.training.trainer import Recipe, train

Contender = Callable[[int], Examples]
"""The examples for each repeat. A control draws new ones each time."""


@dataclass(frozen=True)
class Score:
    validation: float | None
    test: float


Scores = dict[tuple[str, str], list[Score]]
"""The repeats of each (architecture, set)."""


@dataclass(frozen=True)
class Judge:
    context: Context
    validation: Examples | None
    test: Examples

    def score(self, network: Network) -> Score:
        measure = partial(
            accuracy, network, batch_size=self.context.settings.batch_test, compute=self.context.compute
        )
        return Score(None if self.validation is None else measure(self.validation), measure(self.test))

    def recipe(self, spec: ModelSpec, examples: int) -> Recipe:
        return evaluation_recipe(self.context.settings, spec, examples, self.context.flip)

    def compare(self, trials: Mapping[tuple[ModelSpec, str], Contender], meter: Meter) -> Scores:
        """Score each set under its architecture. Sets share seeds, so comparisons are paired."""
        repeats = range(self.context.settings.num_eval)
        jobs = [(spec, name, repeat) for spec, name in trials for repeat in repeats]
        tasks = [
            partial(self._trial, spec, trials[spec, name], repeat, part)
            for (spec, name, repeat), part in zip(jobs, meter.split([1] * len(jobs)), strict=True)
        ]
        scores: Scores = {}
        for (spec, name, _), score in zip(
            jobs, self.context.compute.run(tasks, [1] * len(tasks)), strict=True
        ):
            scores.setdefault((spec.label, name), []).append(score)
        return scores

    def _trial(self, spec: ModelSpec, contender: Contender, repeat: int, meter: Meter) -> Score:
        context, examples = self.context, contender(repeat)
        seed = context.seed.at("evaluation", spec.label, repeat)
        network = context.fresh_network(seed, spec)
        recipe = self.recipe(spec, len(examples))
        train(network, examples, recipe, seed, context.compute, rate_flag="--lr-img", meter=meter)
        return self.score(network)


def summarise(scores: Sequence[Score]) -> dict[str, Any]:
    """Test accuracy's mean, sample deviation and count. One run has no deviation."""
    tests = [score.test for score in scores]
    return {
        "mean": statistics.fmean(tests),
        "std": statistics.stdev(tests) if len(tests) > 1 else None,
        "runs": len(tests),
        "validation_mean": validation_mean(scores),
    }


def validation_mean(scores: Sequence[Score]) -> float | None:
    known = [score.validation for score in scores if score.validation is not None]
    return statistics.fmean(known) if known else None
