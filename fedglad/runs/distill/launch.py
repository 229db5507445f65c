"""From settings to a finished run, on whichever engine they name."""

import os
import pkgutil
from importlib.util import find_spec
from pathlib import Path

from fedglad.config.distill import DistillSettings
from fedglad.core.errors import InputError, RunError
from fedglad.data.readers.python import PythonData
from fedglad.events import Listener, Notice
from fedglad.runs.distill.announcement import announce, introduction
from fedglad.runs.distill.estimate import estimate
from fedglad.runs.distill.plan import make_plan
from fedglad.runs.distill.run import Distillation
from fedglad.runs.hardware import explaining_memory
from fedglad.runs.result import Result, dry_run_result

LAUNCHERS = {
    "local": "fedglad.runs.distill.launch:run_locally",
    "torchrun": "fedglad.runs.distill.cluster:run_on_cluster",
    "flower": "fedglad.silos.coordinator:run_with_silos",
    "files": "fedglad.silos.offline:run_on_files",
}


class RankZeroFailed(RunError):
    """Raised on torchrun's other ranks. Rank 0 reports the cause."""


def launch(settings: DistillSettings, listener: Listener, data: PythonData | None = None) -> Result:
    """Start the run, or continue it."""
    with explaining_memory():
        return pkgutil.resolve_name(LAUNCHERS[engine_name(settings)])(settings, listener, data)


def run_locally(settings: DistillSettings, listener: Listener, data: PythonData | None) -> Result:
    announce(plan := make_plan(settings, listener, data), listener)
    return Distillation(plan.with_real_generator(listener), listener).run()


def preview(settings: DistillSettings, listener: Listener, data: PythonData | None = None) -> Result:
    """A dry run."""
    if (engine := engine_name(settings)) == "flower":
        raise InputError("--dry-run times steps on training data, and silos keep theirs. Leave one out.")
    if engine == "torchrun" and int(os.environ["RANK"]) > 0:  # rank 0 speaks for the run
        return Result({}, Path())
    with explaining_memory():
        planner = (
            pkgutil.resolve_name("fedglad.silos.offline:plan_on_files") if engine == "files" else make_plan
        )
        listener(Notice(introduction(plan := planner(settings, listener, data))))
        return dry_run_result(plan.settings, plan.dataset.classes, estimate(plan, dry_run=True), listener)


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
