"""What a report may know of a run. What lies outside a private run's guarantee is never opened."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedglad.config.files import read_config
from fedglad.config.train import KIND as TRAINING
from fedglad.core.errors import InputError
from fedglad.core.files import is_kind, read_json
from fedglad.evaluation.tables import SYNTHETIC
from fedglad.events import Listener, Notice
from fedglad.runs.folder import FORMAT, RunFolder
from fedglad.runs.manifest import shareable
from fedglad.runs.schemas import FinishedSummary, Partition, RoundEvent, checked

MOST_RUNS = 500
SEARCH_DEPTH = 2
"""Deep enough for a folder of runs, and for a sweep's."""


@dataclass(frozen=True)
class RunRecord:
    name: str
    path: Path
    summary: dict[str, Any]
    settings: dict[str, Any]
    rounds: list[dict[str, Any]]
    """Each round's event."""
    evaluations: list[dict[str, Any]]
    """The events of each round's set under the pool's first architecture, which chooses the best."""
    class_counts: list[list[int]] | None
    """By client. None where they are private, or the server never knew them."""

    @staticmethod
    def read(path: Path, name: str, summary: dict[str, Any] | None = None) -> "RunRecord":
        """A run that is about to finish gives its `summary`, which is not on disk yet."""
        folder = RunFolder(path)
        summary = summary or folder.read_summary()
        if "kind" in summary:
            raise InputError(f"{path} is not a run of `fedglad distill`, and only those have reports.")
        checked(summary, FinishedSummary, folder.summary)
        last, first = summary["rounds"], next(iter(summary["evaluation"]), None)
        partition = folder.place("partition.json", private=False)
        public = summary["privacy"] is None and partition.is_file()
        return RunRecord(
            name,
            path,
            summary,
            shareable(read_config(folder.config)),
            checked(_by_round(folder.measurements("round"), last), list[RoundEvent], folder.metrics),
            _by_round(folder.measurements("evaluation"), last, model=first, set=SYNTHETIC),
            checked(read_json(partition, FORMAT), Partition, partition)["class_counts"] if public else None,
        )


def find_runs(paths: Sequence[Path], listener: Listener) -> dict[str, Path]:
    """The runs at or just below `paths`, by the shortest endings of their paths that tell them apart."""
    found: dict[Path, Path] = {}
    for path in paths:
        if not path.is_dir():
            raise InputError(
                f"{path} is not a folder. Give the folder of a run, of a sweep, or of many runs."
            )
        runs = [path] if _is_run(path) else list(_finished_below(path, SEARCH_DEPTH, listener))
        if not runs:
            raise InputError(
                f"Found no finished run in {path}. Give the folder that `fedglad distill` wrote."
            )
        found |= {run.resolve(): run for run in runs}
    if len(found) > MOST_RUNS:
        raise InputError(f"Found {len(found):,} runs, and a report holds at most {MOST_RUNS}. Name fewer.")
    length = 1
    while len({real.parts[-length:] for real in found}) < len(found):
        length += 1
    return {"/".join(real.parts[-length:]): run for real, run in found.items()}


def _is_run(path: Path) -> bool:
    return RunFolder(path).metrics.is_file()


def _finished_below(folder: Path, depth: int, listener: Listener) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if not path.is_dir() or path.name.startswith("."):
            continue
        if not _is_run(path):
            yield from _finished_below(path, depth - 1, listener) if depth > 1 else ()
        elif not RunFolder(path).summary.is_file():
            listener(Notice(f"{path} did not finish, and is left out."))
        elif is_kind(RunFolder(path).summary, TRAINING):
            listener(Notice(f"{path} is a run of `{TRAINING}`, which has no report, and is left out."))
        else:
            yield path


def _by_round(events: list[dict[str, Any]], last: int, **wanted: object) -> list[dict[str, Any]]:
    """A resumed run may have logged a round twice, and the later one counts."""
    latest = {
        x["round"]: x for x in events if isinstance(x.get("round"), int) and wanted.items() <= x.items()
    }
    return [latest[number] for number in sorted(latest) if number <= last]
