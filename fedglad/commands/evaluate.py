"""`fedglad.evaluate`."""

from typing import Any

from fedglad.commands.arguments import NAMING_DATA, Plugins, allowed, split_data
from fedglad.config.distill import DistillSettings
from fedglad.config.evaluate import FLAGS, relevant
from fedglad.core.errors import InputError
from fedglad.core.files import PathLike, as_path, check_destination
from fedglad.events import Listener, ignore
from fedglad.runs.evaluate import KIND, SetEvaluation
from fedglad.runs.hardware import explaining_memory
from fedglad.runs.reading import read_synthetic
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
    given, file = DistillSettings.merge(in_file, flags), None if out is None or dry_run else as_path(out)
    if file:
        check_destination(file, KIND)
    with explaining_memory():
        stored = read_synthetic(as_path(path), round, client, listener)
        if given.get("best_by") and (round is not None or not stored.origins):
            raise InputError("--best-by chooses among a run's rounds. Give a run's folder, and no --round.")
        trusted = allowed(plugins, flags)
        evaluation = SetEvaluation(stored, given, trusted, data, listener, file, hard_labels, test_only, zca)
        return evaluation.run(dry_run)
