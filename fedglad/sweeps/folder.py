"""A sweep's folder: a run folder and a log for each cell, beside the tables and plots."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from fedglad.config import migration
from fedglad.config.distill import DistillSettings
from fedglad.config.files import read_config
from fedglad.core.errors import InputError
from fedglad.core.files import claimed
from fedglad.runs.folder import OUTSIDE, RunFolder, content_of
from fedglad.sweeps.cells import Cell, experiment_of

_LONGEST_LABEL = 80
_CELL = re.compile(r".*-[0-9a-f]{12}")


class SweepFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.cells = path, path / "cells"
        self.grid = path / "grid.toml"
        if path.is_file():
            raise InputError(f"{path} is a file, so it cannot hold a sweep. Choose another --out.")
        if path.is_dir() and not self._is_ours():
            raise InputError(f"{path} holds something other than a sweep. Choose another --out.")
        # Found by key alone, because a cell's label changes when the grid gains an axis.
        self._earlier = {run.name.rpartition("-")[2]: run for run in self.cells.glob("*-*")}

    def _is_ours(self) -> bool:
        """A sweep writes its grid before anything else, and names each cell by a key."""
        if not self.cells.is_dir():
            return not content_of(self.path)
        if cells := content_of(self.cells):
            return any(map(_CELL.fullmatch, cells))
        return self.grid.is_file() or content_of(self.path) == {self.cells.name}

    @contextmanager
    def claimed(self) -> Iterator[Path]:
        self.cells.mkdir(parents=True, exist_ok=True)
        with claimed(self.path, "Wait for that sweep, or choose another --out."):
            yield self.path

    def run(self, cell: Cell) -> Path:
        alike = (self._finished[one] for one in cell.experiments if one in self._finished)
        return self._earlier.get(cell.key) or next(alike, self.cells / f"{slug(cell.label)}-{cell.key}")

    @cached_property
    def _finished(self) -> dict[str, Path]:
        """The finished runs, by their settings in today's terms: a key changes when a release adds one."""
        found = {}
        for path in sorted(self._earlier.values()):
            with suppress(InputError):  # it is unfinished or damaged, or names a plug-in
                summary, stored = (run := RunFolder(path)).read_summary(), read_config(run.config)
                if not (migration.is_old(stored) and summary.get("synthetic_images")):  # by another method
                    settings = DistillSettings.resolve(DistillSettings.migrated(stored))
                    found[experiment_of(settings, run.read_fingerprints().get("data", {}))] = path
        return found

    def log(self, cell: Cell) -> Path:
        """A private run's notices may tell of the data, so they lie outside the folder that gets shared."""
        real = self.path.resolve()
        beside = real.with_name(f"{real.name}.{OUTSIDE}")
        place = self.path if cell.point.values["epsilon"] is None else beside
        return place / "logs" / f"{self.run(cell).name}.log"

    def summary(self, cell: Cell) -> dict[str, Any] | None:
        """None unless the cell is finished. A private run's time depends on its data, and is left out."""
        run = RunFolder(self.run(cell))
        if not run.summary.is_file():
            return None
        summary = run.read_summary()
        return summary | {"seconds": {"rounds": 0} if summary["privacy"] else run.read_seconds()}


def slug(text: str) -> str:
    """A file name that is safe on every system and needs no quoting, whatever the user's values are."""
    return re.sub(r"[^A-Za-z0-9.=-]+", "_", text)[:_LONGEST_LABEL].strip("._-")
