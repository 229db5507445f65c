"""Evaluation trials that outlast an interruption."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from fedglad.core.checkpoints import ROUNDS, CheckpointStore
from fedglad.core.files import claimed
from fedglad.core.meter import Meter
from fedglad.core.records import Record
from fedglad.evaluation.comparison import Comparison
from fedglad.evaluation.evaluator import Evaluator
from fedglad.runs.runner import resumable

Answer = Callable[[Record, Callable[[], Record]], Record]
"""Gives a trial's result, from wherever it is to be had. It is offered a way to run the trial here."""


def spread(
    evaluator: Evaluator, answer: Answer, processes: int, jobs: list[Record], costs: list[float], meter: Meter
) -> list[Record]:
    def task(job: Record, part: Meter) -> Record:
        result = answer(job, partial(evaluator.run_trial, job, part))
        part.fill()
        return result

    tasks = [partial(task, *pair) for pair in zip(jobs, meter.split(costs), strict=True)]
    return evaluator.compute.run(tasks, costs, processes)


@contextmanager
def keeping_trials(comparison: Comparison, folder: Path, identity: object) -> Iterator[Comparison]:
    """Its trials stay in `folder` until the block ends well. `identity` is all else that they depend on."""
    store, prefix = (
        CheckpointStore(folder, ROUNDS, comparison.listener),
        hashlib.sha256(repr(identity).encode()),
    )

    def answer(job: Record, here: Callable[[], Record]) -> Record:
        return store.evaluation(f"{prefix.hexdigest()[:16]}_{job.digest()}", here)

    with (
        claimed(folder, "Wait for that evaluation, or choose another --out."),
        resumable(folder, "give the same command again", comparison.listener),
    ):
        yield replace(comparison, spread=partial(spread, comparison.evaluator, answer, 1))
        store.forget_evaluations()
    with suppress(OSError):  # the folder may hold something else
        (folder / ".lock").unlink(missing_ok=True)
        folder.rmdir()
