"""Kill a run at random moments, resume it each time, and check what it ends with.

    python scripts/kill_and_resume.py [--kills 30] [flags of fedglad distill]

A plain run must end with an unbroken run's bits. In a private one, no ledger may ever fall.
"""

import contextlib
import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import click

SIGNALS = (signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT)
KILLS_PER_RUN = 30
"""The mean wait for a kill is the unbroken run's time over this. Runs follow each other as needed."""
EARLY_SHARE = 0.2
"""These kills come as a run starts or is restored. The rest wait for it to do new work."""


def newest(run: Path) -> str:
    """The checkpoint that was written last."""
    with contextlib.suppress(OSError, ValueError):
        return max(run.glob("checkpoints/[!.]*"), key=lambda path: path.stat().st_mtime_ns).stem[:30]
    return "nothing"


def sit(
    flags: list[str], out: Path, seconds: float | None, how: int = signal.SIGKILL, early: bool = True
) -> tuple[str, float]:
    """Start or resume a run, and signal it after `seconds`. Returns its fate and its time."""
    restored = newest(out)
    command = [sys.executable, "-m", "fedglad", "distill", *flags, "--out", str(out), "--resume"]
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors) as run,
    ):
        assert run.stdout is not None
        run.stdout.readline()
        while not early and run.poll() is None and newest(out) == restored:
            time.sleep(0.02)
        began, signalled = time.monotonic(), False
        try:
            run.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            signalled = not (out / "summary.json").exists()
            run.send_signal(how)
            run.communicate()
        errors.seek(0)
        said = errors.read()
    if signalled and "Traceback" not in said:
        return "killed", time.monotonic() - began
    if (out / "summary.json").exists():
        return "finished", time.monotonic() - began
    if "below its quorum" in said and "budget is spent" in said:
        return "out of budget", time.monotonic() - began
    raise click.ClickException(f"The run failed by itself:\n{said}")


def result(run: Path) -> dict[str, object]:
    last = max(run.glob("checkpoints/server_round_*"))
    files = {path.name: path.read_bytes() for path in (*run.glob("*.pt"), last)}
    return {"summary.json": json.loads((run / "summary.json").read_text()) | {"seconds": None}} | files


def charges(run: Path) -> Counter[tuple[str, str]]:
    books = {
        path.name: json.loads(path.read_text())["runs"]["run"] for path in run.glob("ledgers/client_*.json")
    }
    return Counter({(name, kind): line["charged"] for name in books for kind, line in books[name].items()})


@click.command(context_settings={"ignore_unknown_options": True}, help=__doc__)
@click.option("--kills", default=30, show_default=True)
@click.option("--moments", default=0, show_default=True, help="Seed of the moments and the signals.")
@click.argument("extra", nargs=-1, type=click.UNPROCESSED)
def main(kills: int, moments: int, extra: tuple[str, ...]) -> None:
    flags, draws = ["--preset", "tiny", "--device", "cpu", *extra], random.Random(moments)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # children would inherit an ignored one
    with tempfile.TemporaryDirectory() as scratch:
        whole, done = Path(scratch, "unbroken"), 0
        longest_wait = 2 * sit(flags, whole, None)[1] / KILLS_PER_RUN
        while done < kills:
            run, fate = Path(scratch, f"from-kill-{done}"), "killed"
            while fate == "killed":
                before, how = charges(run), draws.choice(SIGNALS)
                wait = draws.uniform(0, longest_wait) if done < kills else None
                fate = sit(flags, run, wait, how, early=draws.random() < EARLY_SHARE)[0]
                if fallen := before - charges(run):
                    raise click.ClickException(f"Spent budget fell: {fallen}")
                if fate == "killed":
                    done += 1
                    click.echo(f"{done:3}  {how.name:8}after {newest(run)}")
            if charges(whole):
                click.echo(f"     {fate}; no ledger fell")
            elif wrong := [name for name, value in result(whole).items() if result(run).get(name) != value]:
                raise click.ClickException(f"These differ from the unbroken run's: {', '.join(wrong)}")
            else:
                click.echo("     finished, identical to the unbroken run")


if __name__ == "__main__":
    main()
