"""From settings to a finished run, on whichever engine they name."""

import os
import pkgutil
from importlib.util import find_spec

from fedglad.config.distill import DistillSettings
from fedglad.core.errors import InputError, RunError
from fedglad.data.readers.python import PythonData
from fedglad.events import Listener
from fedglad.runs.distill.plan import make_plan
from fedglad.runs.distill.run import Distillation
from fedglad.runs.hardware import explaining_memory
from fedglad.runs.result import Result

LAUNCHERS = {
    "local": "fedglad.runs.distill.launch:run_locally",
    "torchrun": "fedglad.runs.distill.cluster:run_on_cluster",
    "flower": "fedglad.silos.coordinator:run_with_silos",
    "files": "fedglad.silos.offline:run_on_files",
}
"""Each plans the run for a `Distillation` with its own engine. Only the chosen one is imported."""


class RankZeroFailed(RunError):
    """Raised on torchrun's other ranks. Rank 0 reports the cause."""


def launch(
    settings: DistillSettings, listener: Listener, data: PythonData | None = None, dry_run: bool = False
) -> Result:
    """Start the run, or continue it."""
    with explaining_memory():
        return pkgutil.resolve_name(LAUNCHERS[engine_name(settings)])(settings, listener, data, dry_run)


def run_locally(
    settings: DistillSettings, listener: Listener, data: PythonData | None, dry_run: bool
) -> Result:
    return Distillation(make_plan(settings, listener, data), listener).run(dry_run)


def engine_name(settings: DistillSettings) -> str:
    transport, engine = settings.transport, settings.transport.engine
    started = {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()
    if transport.contributions:
        if started or engine not in ("auto", "local"):
            raise InputError("--contributions are combined in one process. Leave out torchrun and --engine.")
        return "files"
    if engine == "torchrun" and not started:
        raise InputError(
            "--engine torchrun needs torchrun to start it: torchrun --nproc-per-node N -m fedglad distill ..."
        )
    if engine == "flower" and not (find_spec("flwr") and find_spec("cryptography")):
        raise InputError("--engine flower needs its extra. Run: pip install 'fedglad[flower]'")
    if engine != "flower" and transport.keys is not None:
        raise InputError("--keys is for a run with silos. Add --engine flower, or leave it out.")
    if engine == "auto":
        return "torchrun" if started else "local"
    return engine
