"""`fedglad.evaluate`."""

from pathlib import Path
from typing import Any

from fedglad.commands.arguments import NAMING_DATA, Plugins, allowed, split_data
from fedglad.config.distill import DistillSettings
from fedglad.config.evaluate import FLAGS, relevant
from fedglad.core.errors import InputError
from fedglad.core.files import PathLike, as_path, check_destination
from fedglad.evaluation.sites import site_rows
from fedglad.evaluation.tables import evaluation_rows
from fedglad.events import Listener, ignore
from fedglad.runs.evaluate import KIND, evaluate_set, save_results
from fedglad.runs.hardware import explaining_memory
from fedglad.runs.result import Result


def evaluate(
    path: PathLike,
    *,
    round: int | None = None,
    client: int | None = None,
    hard_labels: bool = False,
    test_only: bool = False,
    zca: bool | None = None,
    out: PathLike | None = None,
    config: PathLike | None = None,
    plugins: Plugins = (),
    dry_run: bool = False,
    listener: Listener = ignore,
    **options: Any,
) -> Result:
    """Run `fedglad evaluate` on a result, a run's folder or an export, with any of its flags as keywords.

    A run that was given its data in memory needs it again, as `distill` takes it.
    """
    flags, data = split_data(options)
    flags = DistillSettings.respell(flags)
    for name in flags.keys() - FLAGS:
        raise InputError(f"{name} is a setting of distill, and has no effect on an evaluation. Leave it out.")
    in_file = DistillSettings.respell(DistillSettings.read(config))
    in_file = {name: value for name, value in relevant(in_file).items() if not (data and name in NAMING_DATA)}
    source, file = as_path(path), None if out is None or dry_run else as_path(out)
    if file:
        check_destination(file, KIND)
        file.parent.mkdir(parents=True, exist_ok=True)
    with explaining_memory():
        results = evaluate_set(
            source,
            DistillSettings.merge(in_file, flags),
            round=round,
            client=client,
            hard_labels=hard_labels,
            test_only=test_only,
            zca=zca,
            plugins=allowed(plugins, flags),
            data=data,
            out=file,
            dry_run=dry_run,
            listener=listener,
        )
    tables = {"evaluation": evaluation_rows(results["evaluation"]), "sites": site_rows(results["sites"])}
    files = save_results(results, source, file) if file else []
    return Result(results, file.parent if file else Path(), results["data"]["classes"], tables, files)
