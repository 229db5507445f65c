"""From settings to a finished run, on whichever engine they name."""

import os
import pkgutil
from collections.abc import Callable
from importlib.util import find_spec

from fedglad.config.distill import DistillSettings
from fedglad.core.errors import InputError, RunError
from fedglad.data.readers.python import PythonData
from fedglad.events import Listener
from fedglad.runs.distill.plan import Plan, make_plan
from fedglad.runs.distill.run import Result, Run
from fedglad.runs.hardware import explaining_memory

Announce = Callable[[Plan], None]

LAUNCHERS = {
    "local": "fedglad.runs.distill.launch:run_locally",
    "torchrun": "fedglad.runs.distill.cluster:run_on_cluster",
    "flower": "fedglad.silos.coordinator:run_with_silos",
}


class RankZeroFailed(RunError):
    """Raised on torchrun's other ranks. Rank 0 reports the cause."""


def launch(
    settings: DistillSettings,
    listener: Listener,
    datasets: PythonData | None = None,
    announce: Announce = lambda plan: None,
) -> Result:
    """Start the run, or continue it. `announce` is shown the plan before any long work."""
    with explaining_memory():
        return pkgutil.resolve_name(LAUNCHERS[engine_name(settings)])(settings, listener, datasets, announce)


def run_locally(
    settings: DistillSettings, listener: Listener, datasets: PythonData | None, announce: Announce
) -> Result:
    announce(plan := make_plan(settings, listener, datasets))
    return Run(plan.with_real_generator(listener), listener).execute()


def is_worker(settings: DistillSettings) -> bool:
    """Whether another process writes the run's folder, and speaks for the run."""
    return engine_name(settings) == "torchrun" and int(os.environ["RANK"]) > 0


def engine_name(settings: DistillSettings) -> str:
    started = {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()
    if settings.engine == "torchrun" and not started:
        raise InputError(
            "--engine torchrun needs torchrun to start it: torchrun --nproc-per-node N -m fedglad distill ..."
        )
    if settings.engine == "flower" and not (find_spec("flwr") and find_spec("cryptography")):
        raise InputError("--engine flower needs its extra. Run: pip install 'fedglad[flower]'")
    if settings.engine != "flower" and settings.keys is not None:
        raise InputError("--keys is for a run with silos. Add --engine flower, or leave it out.")
    if settings.engine == "auto":
        return "torchrun" if started else "local"
    return settings.engine
