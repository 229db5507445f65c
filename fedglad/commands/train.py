"""`fedglad.train`."""

from dataclasses import replace
from typing import Any

from fedglad.commands.arguments import Plugins, load
from fedglad.config.train import TASKS, TrainSettings, task_asked
from fedglad.data.readers.python import PythonData
from fedglad.events import Listener, ignore
from fedglad.runs.folder import RunFolder
from fedglad.runs.hardware import explaining_memory
from fedglad.runs.result import Result, dry_run_result
from fedglad.runs.train.plan import make_plan
from fedglad.runs.train.run import TIMED_STEPS, Training, estimate, make_task, timed_step


def train(
    *, plugins: Plugins = (), dry_run: bool = False, listener: Listener = ignore, **options: Any
) -> Result:
    """Run `fedglad train`, with any of its flags as keywords: `train(dataset=(images, labels), epochs=5)`.

    Data, `preset`, `config`, `plugins` and `listener` are as in `distill`.
    """
    task = task_asked(*(options.get(name) for name in ("task", "config", "out", "resume")))
    settings, data = load(TASKS.load(task), options, plugins)
    with explaining_memory(settings.memory_advice):
        return (preview if dry_run else run_training)(settings, listener, data)


def run_training(
    settings: TrainSettings, listener: Listener = ignore, data: PythonData | None = None
) -> Result:
    if (out := settings.output.out) is not None:
        RunFolder(out).check(settings.output.resume)
    earlier = out if out and RunFolder(out).config.is_file() else None
    plan = replace(make_plan(settings, listener, data), earlier=earlier)
    return Training(plan, listener).run()


def preview(settings: TrainSettings, listener: Listener, data: PythonData | None) -> Result:
    plan = replace(make_plan(settings, listener, data), dry_run=True)
    task = make_task(plan, listener)
    times = [timed_step(task, step) for step in range(min(TIMED_STEPS, plan.steps))]
    return dry_run_result(plan.settings, plan.dataset.classes, estimate(plan, times), listener)
