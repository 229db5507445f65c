"""The Python interface."""

import os
from pathlib import Path
from typing import Any

from fedglad.config.distill import DistillSettings
from fedglad.config.files import read_config
from fedglad.config.presets import preset_values
from fedglad.events import Listener, ignore
from fedglad.experiment.hardware import explaining_memory
from fedglad.experiment.plan import make_plan
from fedglad.experiment.run import Result, Run


def distill(
    *,
    preset: str | None = None,
    config: str | os.PathLike[str] | None = None,
    listener: Listener = ignore,
    **options: Any,
) -> Result:
    """Run `fedglad distill`, with its flags as keywords: `distill(nworkers=10, beta=0.5)`.

    `dataset` also takes a torch Dataset of (image, label) pairs, or a tuple of them: (train, test) or
    (train, validation, test). Nothing is printed; `listener` is called with each event, from any thread.

    Raises InputError for a wrong setting or file, before any long work, and RunError if the run fails.
    """
    datasets = None if isinstance(options.get("dataset"), str | os.PathLike) else options.pop("dataset", None)
    options = {
        name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in options.items()
    }
    stored = [preset_values(preset) if preset else {}, read_config(Path(config)) if config else {}]
    if datasets is not None:
        stored = [{name: layer[name] for name in layer.keys() - {"dataset", "data_path"}} for layer in stored]
    settings = DistillSettings.resolve(*stored, options)
    with explaining_memory():
        return Run(make_plan(settings, listener, datasets).with_real_generator(listener), listener).execute()
