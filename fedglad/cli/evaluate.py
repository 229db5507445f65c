"""`fedglad evaluate`."""

from pathlib import Path
from typing import Any

import click

import fedglad
from fedglad.cli.console import Console
from fedglad.cli.export import client_option, round_option
from fedglad.cli.options import GroupedCommand, config_option, plugin_option, setting_flags
from fedglad.config.distill import DistillSettings
from fedglad.config.evaluate import FLAGS
from fedglad.evaluation.sites import site_lines
from fedglad.evaluation.tables import detail_lines, evaluation_lines, printable, traits


@click.command(cls=GroupedCommand, short_help="Train fresh networks on a synthetic set, and test them.")
@click.argument("path", type=click.Path(path_type=Path))
@round_option
@client_option
@click.option("--hard-labels", is_flag=True, help="Ignore the set's soft labels.")
@click.option(
    "--test-only", is_flag=True, help="--data-path holds no training data, so there are no controls."
)
@click.option(
    "--zca/--no-zca",
    default=None,
    help="The set is whitened, so whiten the real data too.  [default: if an images_zca file is beside it]",
)
@click.option(
    "--out", type=click.Path(dir_okay=False, path_type=Path), metavar="FILE.json", help="Save the results."
)
@config_option
@plugin_option
@setting_flags(DistillSettings, FLAGS)
def evaluate(path: Path, **flags: Any) -> None:
    """Train fresh networks on a synthetic set and on its controls, and test them on real data.

    PATH is a run's folder, an export, or another program's set: an images_best.pt beside its labels_best.pt,
    a result file, or a folder of pictures for each class. Settings resolve as defaults < those that made the
    set < --config < flags, so a run alone repeats its own evaluation.
    """
    with Console() as console:
        result = fedglad.evaluate(path, listener=console, **flags)
    click.echo("\n".join(_lines(path, result.summary)))
    for written in result.files:
        click.echo(f"Wrote {written}")


def _lines(path: Path, results: dict[str, Any]) -> list[str]:
    described, data, evaluation = results["synthetic_set"], results["data"], results["evaluation"]
    choices = [f"{name} {described[name]}" for name in ("round", "client") if described[name] is not None]
    whitening: dict[bool | None, list[str]] = {
        True: ["      Whitened with ZCA, fitted to the training images"],
        None: ["      The set may be whitened, and this data is not. If it was made with ZCA, add --zca."],
    }
    return [
        f"Set   {path}: {', '.join(choices + traits(described))}",
        f"Data  {printable(data['name'])}: {data['test_images']:,} test images",
        *whitening.get(described["whitened"], []),
        "",
        *evaluation_lines(evaluation, results["synthetic_images"]),
        *site_lines(results["sites"]),
        *detail_lines(evaluation, data["classes"]),
    ]
