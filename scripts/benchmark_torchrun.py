"""Time one single-threaded process against several ranks, and check that their results are identical.

    python scripts/benchmark_torchrun.py [--ranks 2] [flags of fedglad distill]

It needs an idle core for each rank. With no flags, it times the default run.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click


def timed(launcher: list[str], flags: tuple[str, ...], out: Path) -> tuple[float, float]:
    """Seconds for the whole command, and for its rounds and evaluation alone."""
    command = [sys.executable, *launcher, "-m", "fedglad", "distill", "--device=cpu", *flags, f"--out={out}"]
    began = time.monotonic()
    done = subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, capture_output=True, text=True)
    if done.returncode:
        raise click.ClickException(done.stderr)
    return time.monotonic() - began, sum(json.loads((out / "summary.json").read_text())["seconds"].values())


@click.command(context_settings={"ignore_unknown_options": True}, help=__doc__)
@click.option("--ranks", default=2, show_default=True)
@click.argument("flags", nargs=-1, type=click.UNPROCESSED)
def main(ranks: int, flags: tuple[str, ...]) -> None:
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"]
    with tempfile.TemporaryDirectory() as scratch:
        folders = Path(scratch, "one"), Path(scratch, "many")
        one, many = timed([], flags, folders[0]), timed(torchrun, flags, folders[1])
        images = [{path.name: path.read_bytes() for path in folder.glob("*.pt")} for folder in folders]
        summaries = [
            json.loads((folder / "summary.json").read_text()) | {"engine": None, "seconds": None}
            for folder in folders
        ]
    for name, alone, spread in zip(("Whole command", "Rounds and evaluation"), one, many, strict=True):
        click.echo(f"{name}: {alone:.1f} s alone, {spread:.1f} s on {ranks} ranks: {alone / spread:.2f}×")
    if images[0] != images[1] or summaries[0] != summaries[1]:
        raise click.ClickException("The results differ.")
    click.echo("The results are identical.")


if __name__ == "__main__":
    main()
