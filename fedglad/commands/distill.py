"""`fedglad.distill`."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from fedglad.commands.arguments import PathLike, Plugins, load
from fedglad.config.distill import DistillSettings
from fedglad.data.readers.python import Clients, Splits
from fedglad.distillation.objectives.base import Objective
from fedglad.events import Listener, ignore
from fedglad.federation.methods.base import Method
from fedglad.runs.distill.launch import launch, preview
from fedglad.runs.result import Result


def distill(
    *,
    preset: str | None = None,
    config: PathLike | None = None,
    dataset: PathLike | Splits | None = None,
    clients: Clients | None = None,
    classes: Sequence[str] | None = None,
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
    plugins: Plugins = (),
    dry_run: bool = False,
    listener: Listener = ignore,
    **options: Any,
) -> Result:
    """Run `fedglad distill`, with any of its flags as keywords: `distill(nworkers=10, beta=0.5)`.

    Keywords override the file `config`, which overrides `preset`; None means "not given". `dataset` also
    takes (images, labels) or a torch Dataset, or a tuple of those: (train, test) or (train, validation,
    test). `clients` has such data for each site, and `dataset` is then the test data. `model`, `objective`
    and `method` also take a class of your own; one that only `config` or a resumed run names must be in
    `plugins`. Nothing is printed: `listener` is called with each event, from any thread.

    Raises InputError for a wrong setting or file, before any long work, and RunError if the run fails.
    """
    options |= {"dataset": dataset, "clients": clients, "classes": classes, "data_path": data_path}
    options |= {"nworkers": nworkers, "beta": beta, "rounds": rounds, "ipc": ipc, "seed": seed, "out": out}
    options |= {"model": model, "objective": objective, "method": method, "preset": preset, "config": config}
    settings, data = load(DistillSettings, options, plugins)
    return (preview if dry_run else launch)(settings, listener, data)
