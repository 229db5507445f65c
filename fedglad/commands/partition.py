"""`fedglad.partition`."""

from pathlib import Path
from typing import Any

from fedglad.commands.arguments import load
from fedglad.config.data import DataSettings
from fedglad.core.files import PathLike, as_path
from fedglad.data import partition as division
from fedglad.data.loading import load_dataset
from fedglad.events import Listener, ignore
from fedglad.runs.result import Result


def partition(
    *, out: PathLike | None = None, dry_run: bool = False, listener: Listener = ignore, **options: Any
) -> Result:
    """Run `fedglad partition`, with any of its flags as keywords. Files are written only if `out` is given.

    The summary's "clients" are each client's rows of the training split, and "sites" their names, if any.
    """
    settings, data = load(DataSettings, options)
    if file := None if out is None or dry_run else as_path(out):
        division.check_destinations(file)
    dataset = load_dataset(settings, listener, data)
    clients = division.partition(dataset, settings, listener)
    counts = division.class_counts(dataset.train.labels, clients, dataset.classes).tolist()
    files = [file, division.save_partition(file, dataset, clients, settings, division.KIND)] if file else []
    summary = {
        "dataset": dataset.name,
        "class_counts": counts,
        "clients": [rows.tolist() for rows in clients],
        "sites": [site.name for site in dataset.clients],
    }
    table = [dict(zip(dataset.classes, row, strict=True)) for row in counts]
    folder = file.parent if file else Path()
    return Result(summary, folder, list(dataset.classes), {"class_counts": table}, files)
