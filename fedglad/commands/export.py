"""`fedglad.export`."""

from pathlib import Path

from fedglad.commands.arguments import PathLike, as_path
from fedglad.core.errors import InputError
from fedglad.events import Listener, ignore
from fedglad.runs.export import export_run
from fedglad.runs.tensors import FILE_FORMATS


def export(
    run: PathLike,
    out: PathLike | None = None,
    *,
    format: str | None = None,
    round: int | None = None,
    client: int | None = None,
    normalised: bool = False,
    latents: bool = False,
    listener: Listener = ignore,
) -> list[Path]:
    """Run `fedglad export` on a result or a run's folder. Returns the paths written, the set's first."""
    if format not in (None, *FILE_FORMATS, "png"):
        raise InputError(
            f"There is no format called {format!r}. Choose from: {', '.join(FILE_FORMATS)}, png."
        )
    file = None if out is None else as_path(out)
    return export_run(
        as_path(run),
        format,
        file,
        round=round,
        client=client,
        normalised=normalised,
        latents=latents,
        listener=listener,
    )
