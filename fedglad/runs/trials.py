"""Evaluation trials that outlast an interruption."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from fedglad.core.checkpoints import ROUNDS, CheckpointStore
from fedglad.core.files import claimed
from fedglad.core.records import Record
from fedglad.evaluation.comparison import Comparison
from fedglad.runs.runner import resumable


@contextmanager
def keeping_trials(comparison: Comparison, folder: Path, identity: object) -> Iterator[Comparison]:
    """Its trials stay in `folder` until the block ends well. `identity` is all else that they depend on."""
    store = CheckpointStore(folder, ROUNDS, comparison.listener)
    prefix = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]

    def answer(job: Record, here: Callable[[], Record]) -> Record:
        return store.evaluation(f"{prefix}_{job.digest()}", here)

    with (
        claimed(folder, "Wait for that evaluation, or choose another --out."),
        resumable(folder, "give the same command again", comparison.listener),
    ):
        yield replace(comparison, answer=answer)
        store.forget_evaluations()
    with suppress(OSError):  # the folder may hold something else
        (folder / ".lock").unlink(missing_ok=True)
        folder.rmdir()
