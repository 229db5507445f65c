"""`fedglad.train`."""

from dataclasses import replace
from typing import Any

from fedglad.commands.arguments import Plugins, load
from fedglad.config.train import TASKS, TrainSettings, task_asked
from fedglad.data.readers.python import PythonData
from fedglad.events import Listener, ignore
from fedglad.runs.folder import RunFolder
from fedglad.runs.hardware import explaining_memory
from fedglad.runs.result import Result
from fedglad.runs.train.plan import make_plan
from fedglad.runs.train.run import Training


def train(
    *, plugins: Plugins = (), dry_run: bool = False, listener: Listener = ignore, **options: Any
) -> Result:
    """Run `fedglad train`, with any of its flags as keywords: `train(dataset=(images, labels), epochs=5)`.

    Data, `preset`, `config`, `plugins` and `listener` are as in `distill`.
    """
    task = task_asked(*(options.get(name) for name in ("task", "config", "out", "resume")))
    settings, data = load(TASKS.load(task), options, plugins)
    return run_training(settings, listener, data, dry_run)


def run_training(
    settings: TrainSettings,
    listener: Listener = ignore,
    data: PythonData | None = None,
    dry_run: bool = False,
) -> Result:
    out = None if dry_run else settings.output.out
    if out is not None:
        RunFolder(out).check(settings.output.resume)
    earlier = out if out and RunFolder(out).config.is_file() else None
    with explaining_memory(settings.memory_advice):
        plan = replace(make_plan(settings, listener, data), earlier=earlier, dry_run=dry_run)
        return Training(plan, listener).run(dry_run)
