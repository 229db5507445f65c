"""Check every point of a grid before any runs, and give each an identity that outlasts the sweep."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fedglad.config.base import named_code
from fedglad.config.data import DataSettings
from fedglad.config.distill import DistillSettings
from fedglad.config.files import PRESET
from fedglad.core.errors import InputError
from fedglad.data.readers.python import PythonData
from fedglad.events import Event, Listener, Notice, Progress
from fedglad.runs.distill.plan import make_plan
from fedglad.runs.identity import PLACES, ROUNDING, fingerprints
from fedglad.sweeps.grid import Point
from fedglad.sweeps.labels import UNSET, describe
from fedglad.sweeps.sources import source_digest

SEEDS = ("seed", "partition_seed")
"""Cells that differ only in these are repeats of one experiment."""

_CIRCUMSTANCES = ROUNDING | {"engine", "logdir", "tensorboard"}
"""These may change, so that a cell that ran out of memory can be retried without repeating the others."""
_DECIDING_DATA = DataSettings.fields().keys() - {"nworkers", "beta", "bias"} | {"generator"}
_DECIDING_DATA |= {"backbone", "model", "eval_mode"}  # which may name files of weights
_MOST_FAULTS = 5


@dataclass(frozen=True)
class Cell:
    point: Point
    """With every setting resolved, so that a worker runs exactly what was checked."""
    coordinates: dict[str, Any]
    """Its values of the settings that vary over the grid."""
    sources: dict[str, str]
    """The digest of each plug-in's source."""
    key: str
    """Equal for equal settings, data and plug-in source, within one release."""
    experiments: tuple[str, ...] = ()
    """What `experiment_of` may give for its run. Empty if a stored run could not prove to be it."""

    @property
    def label(self) -> str:
        return describe(self.coordinates) or "the only cell"


def experiment_of(settings: DistillSettings, digests: dict[str, str]) -> str:
    """All that decides a run's result: the settings that apply to it, and the fingerprints of its data."""
    ignored = _CIRCUMSTANCES | PLACES | {"duplicates"} | settings.unused().keys()
    applying = {name: value for name, value in settings.flat().items() if name not in ignored}
    return json.dumps([applying, digests], sort_keys=True)


def checked_cells(grid: Sequence[Point], listener: Listener, data: PythonData | None = None) -> list[Cell]:
    """The distinct cells. If any could not start, one error names them, and so nothing is run."""
    names = list(dict.fromkeys(name for point in grid for name in point.values))
    axes = [name for name in names if len({repr(point.values.get(name)) for point in grid}) > 1]
    checker = _Checker(listener, data)
    cells: dict[str, Cell] = {}
    faults: dict[str, list[Point]] = {}
    for done, point in enumerate(grid, start=1):
        try:
            cell = checker.cell(point, axes)
            cells.setdefault(cell.key, cell)
        except InputError as error:
            faults.setdefault(str(error), []).append(point)
        listener(Progress("Checking", done, len(grid), "cell"))
    if faults:
        raise InputError(_report(faults, axes, len(grid)))
    return list(cells.values())


class _Checker:
    """Plans each experiment as its run will, once for all its seeds, and reads each dataset's bytes once."""

    def __init__(self, listener: Listener, data: PythonData | None) -> None:
        self._listener, self._given_data = listener, data
        self._said: set[Event] = set()
        self._planned: dict[str, tuple[list[DistillSettings], dict[str, str]]] = {}
        self._data: dict[str, dict[str, str]] = {}
        self._sources: dict[str, str] = {}

    def cell(self, point: Point, axes: list[str]) -> Cell:
        settings = point.settings()
        if (engine := settings.transport.engine) not in ("auto", "local"):
            raise InputError(f"A sweep runs on this machine, not on --engine {engine}. Leave it out.")
        values = settings.flat()
        for name in set(named_code(values)) - self._sources.keys():
            self._sources[name] = source_digest(name)
        sources = {name: self._sources[name] for name in named_code(values)}
        deciding = {name: values[name] for name in values if name not in _CIRCUMSTANCES or name in axes}
        planned, digests = self._plan(settings)
        identity = json.dumps([deciding, digests, sources], sort_keys=True)
        coordinates = {name: _coordinate(name, point, values) for name in axes}
        key = hashlib.sha256(identity.encode()).hexdigest()[:12]
        own = {name: values[name] for name in ("seed", "precision")}
        provable = not sources and _CIRCUMSTANCES.isdisjoint(axes)
        experiments = tuple(experiment_of(one.but(**own), digests) for one in planned if provable)
        return Cell(Point(values, point.plugins), coordinates, sources, key, experiments)

    def _plan(self, settings: DistillSettings) -> tuple[list[DistillSettings], dict[str, str]]:
        """The ways in which a run may store these settings, and the fingerprints of what they read."""
        experiment = json.dumps(settings.flat() | {"seed": None})
        if experiment not in self._planned:
            # On the CPU, or this process would hold memory on a GPU throughout.
            plan = make_plan(settings.but(device="cpu", precision="fp32"), self._say, self._given_data)
            data = json.dumps(plan.settings.flat(_DECIDING_DATA))
            if data not in self._data:
                self._data[data] = fingerprints(plan.dataset, plan.settings)
            self._planned[experiment] = _spellings(plan.settings, plan.context.shape[1]), self._data[data]
        return self._planned[experiment]

    def _say(self, event: Event) -> None:
        if isinstance(event, Notice):
            if event in self._said:
                return
            self._said.add(event)
        self._listener(event)


def _spellings(settings: DistillSettings, side: int) -> list[DistillSettings]:
    """With `--model auto` also by the name of what it chooses, where that builds the same network."""
    named = settings.but(model=(spec := settings.network.spec(side)).name)
    return [settings, named] if named.network.spec(side) == spec else [settings]


def _coordinate(name: str, point: Point, resolved: dict[str, Any]) -> Any:
    if name == PRESET:
        return point.values[PRESET]
    table, _, option = name.partition(".")
    value = resolved[table].get(option) if option else resolved[name]
    return UNSET if value is None and name in point.values else value


def _report(faults: dict[str, list[Point]], axes: list[str], total: int) -> str:
    wrong = sum(map(len, faults.values()))
    if len(faults) == 1 and wrong == total:
        return next(iter(faults))
    lines = [f"{wrong} of {total} cells cannot run, so none was started."]
    for message, (first, *others) in list(faults.items())[:_MOST_FAULTS]:
        place = describe({name: first.values.get(name) for name in axes})
        lines.append(f"  {place}{f' and {len(others)} more' if others else ''}: {message}")
    if len(faults) > _MOST_FAULTS:
        lines.append(f"  ... and {len(faults) - _MOST_FAULTS} other faults.")
    return "\n".join(lines)
