"""`fedglad.distill`."""

from collections.abc import Sequence
from typing import Any

from fedglad.commands.arguments import Plugins, load
from fedglad.config.distill import DistillSettings
from fedglad.core.files import PathLike
from fedglad.data.readers.python import Clients, Splits
from fedglad.events import Listener, ignore
from fedglad.runs.distill.launch import launch
from fedglad.runs.result import Result


def distill(
    *,
    dataset: PathLike | Splits | None = None,
    clients: Clients | None = None,
    classes: Sequence[str] | None = None,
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
    options |= {"dataset": dataset, "clients": clients, "classes": classes}
    settings, data = load(DistillSettings, options, plugins)
    return launch(settings, listener, data, dry_run)
