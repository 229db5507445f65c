"""`fedglad.contribute`."""

from collections.abc import Sequence
from typing import Any

from fedglad.commands.arguments import split_data
from fedglad.config.silo import ContributeSettings
from fedglad.core.files import PathLike
from fedglad.data.readers.python import Splits
from fedglad.events import Listener, ignore
from fedglad.runs.hardware import explaining_memory
from fedglad.runs.result import Result
from fedglad.silos.contributor import write_contribution


def contribute(
    *,
    dataset: Splits | None = None,
    classes: Sequence[str] | None = None,
    config: PathLike | None = None,
    dry_run: bool = False,
    listener: Listener = ignore,
    **options: Any,
) -> Result:
    """Run `fedglad contribute`, with any of its flags as keywords. `--no-privacy` is `privacy=False`.

    `dataset` takes (images, labels) or a torch Dataset, whose labels `classes` then names. The result stands
    for the file in `distill(contributions=[...])`, and its summary is what the file says besides the sums.
    """
    given, data = split_data(options | {"dataset": dataset, "classes": None if dataset is None else classes})
    settings = ContributeSettings.load(given | {"classes": classes}, config=config)
    with explaining_memory("Use --device cpu."):
        return write_contribution(settings, listener, data, dry_run)
