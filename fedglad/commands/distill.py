"""The Python interface."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn

from fedglad.config.distill import DistillSettings
from fedglad.core import trust
from fedglad.data.readers.python import PythonData, Splits
from fedglad.distillation.objectives.base import Objective
from fedglad.events import Listener, ignore
from fedglad.federation.methods.base import Method
from fedglad.runs.distill.launch import launch
from fedglad.runs.result import Result

PathLike = str | os.PathLike[str]

_NAMING_DATA = {"dataset", "data_path", "client_dirs"}


def distill(
    *,
    preset: str | None = None,
    config: PathLike | None = None,
    dataset: PathLike | Splits | None = None,
    clients: Sequence[Splits] | None = None,
    data_path: PathLike | None = None,
    nworkers: int | None = None,
    beta: float | None = None,
    rounds: int | None = None,
    ipc: int | None = None,
    seed: int | None = None,
    model: str | type[nn.Module] | None = None,
    objective: str | type[Objective] | None = None,
    method: str | type[Method] | None = None,
    out: PathLike | None = None,
    plugins: Iterable[str | type] = (),
    listener: Listener = ignore,
    **options: Any,
) -> Result:
    """Run `fedglad distill`, with any of its flags as keywords: `distill(nworkers=10, beta=0.5)`.

    Keywords override the file `config`, which overrides `preset`; None means "not given". `dataset` also
    takes a torch Dataset of (image, label) pairs, or a tuple of them: (train, test) or (train, validation,
    test). `clients` is a list with such data for each site, and `dataset` is then the test data. `model`,
    `objective` and `method` also take a class of your own; one that only `config` or a resumed run names must
    be in `plugins`. Nothing is printed: `listener` is called with each event, from any thread.

    Raises InputError for a wrong setting or file, before any long work, and RunError if the run fails.
    """
    own = None
    if dataset is not None and not isinstance(dataset, str | os.PathLike):
        own, dataset = dataset, None
    datasets = None if own is None and clients is None else PythonData(own, clients)
    options |= {"dataset": dataset, "data_path": data_path, "nworkers": nworkers, "beta": beta, "ipc": ipc}
    options |= {"rounds": rounds, "seed": seed, "out": out}
    code = {"model": model, "objective": objective, "method": method}
    code |= {name: options.get(name) for name in ("space", "features")}
    options |= {name: trust.name_of(value) for name, value in code.items() if value is not None}
    listed = [plugins] if isinstance(plugins, str | type) else plugins
    without = () if datasets is None else _NAMING_DATA
    settings = DistillSettings.load(options, preset, config, map(trust.name_of, listed), without)
    return launch(settings, listener, datasets)
