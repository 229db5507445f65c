"""`fedglad export`."""

from pathlib import Path

import click


@click.command()
@click.argument("run", type=click.Path(path_type=Path))
@click.option(
    "--format",
    "file_format",
    type=click.Choice(["npz", "pt", "safetensors", "png"], case_sensitive=False),
    help="png writes class folders.  [default: the suffix of --out, else npz]",
)
@click.option("--out", type=click.Path(path_type=Path), help="Where to write.  [default: RUN/export.FORMAT]")
def export(run: Path, file_format: str | None, out: Path | None) -> None:
    """Write a run's synthetic set, with a JSON manifest that describes it."""
    from fedglad.runs.export import export_run

    for path in export_run(run, file_format, out):
        click.echo(f"Wrote {path}")
