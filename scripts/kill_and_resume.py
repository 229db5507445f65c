"""Signal runs at random moments, resume them each time, and check what they end with.

    python scripts/kill_and_resume.py [--kills 30] [flags of fedglad distill]

The signals are shared among three kinds of run, and every run must finish. An ordinary one must end with an
unbroken run's bits. So must an extended one, whose finished result must stand meanwhile. A private one must
make its set within its ε, with no client left out, and no ledger may ever fall.
"""

import contextlib
import json
import multiprocessing
import os
import random
import shutil
import signal
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import numpy as np
from tqdm import tqdm

import fedglad
from fedglad.cli.main import main as command
from fedglad.config.data import DataSettings
from fedglad.data.loading import load_dataset

SIGNALS = (signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT)
EARLY_SHARE = 0.2
"""These come as a run starts or is restored. The rest wait for it to do new work."""
KILLS_PER_RUN = 20
"""The mean wait for a signal is the unbroken run's time over this. Runs follow each other as needed."""

ROUNDS, EPSILON = 3, 100
SMALL = (
    f"--preset tiny --device cpu --nworkers 3 --beta 5 --rounds {ROUNDS} --width 8 --ipc 2 --iterations 4 "
    "--eval-mode S --epoch-eval-train 5"
)
KINDS = {"ordinary": "", "private": f"--epsilon {EPSILON} --lot-size 30 --jobs 3", "extended": ""}

# Importing takes longer than these runs do, so each sitting is forked from a process that has done that.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(
    ["fedglad.runs.distill.launch", "fedglad.privacy.prv", "matplotlib.figure", "opacus", "torch._dynamo"]
)


def distill(words: list[str], log: Path) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a killed process would leave behind
    with log.open("w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    command(["distill", *words])


@dataclass(frozen=True)
class Run:
    path: Path
    flags: list[str]

    def sit(self, seconds: float | None = None, how: int = signal.SIGKILL, early: bool = True) -> bool:
        """Start or resume it, and signal it after `seconds`. Returns whether that stopped it."""
        restored, log = self.newest(), self.path.with_name("log")
        log.write_bytes(b"")
        process = PROCESSES.Process(
            target=distill, args=([*self.flags, f"--out={self.path}", "--resume"], log)
        )
        process.start()
        while process.is_alive() and not (log.read_bytes() and (early or self.newest() != restored)):
            time.sleep(0.01)
        process.join(seconds)
        if signalled := process.is_alive():
            assert process.pid is not None
            os.kill(process.pid, how)
            process.join()
        said = log.read_text()
        if "Traceback" in said or "Error:" in said or (process.exitcode and not signalled):
            raise click.ClickException(f"The run failed by itself:\n{said}")
        return self.summary().get("rounds") != ROUNDS if signalled else False

    def newest(self) -> str:
        """The checkpoint that was written last."""
        while True:
            with contextlib.suppress(FileNotFoundError):  # one was pruned meanwhile
                files = self.path.glob("checkpoints/**/[!.]*.safetensors")
                last = max(files, key=lambda path: path.stat().st_mtime_ns, default=None)
                return str(last.relative_to(self.path / "checkpoints"))[:44] if last else "nothing"

    def summary(self) -> dict[str, Any]:
        path = self.path / "summary.json"
        return json.loads(path.read_text()) | {"seconds": None} if path.exists() else {}

    def result(self) -> dict[str, object]:
        last = max(self.path.glob("checkpoints/server_round_*"))
        files = {path.name: path.read_bytes() for path in (*self.path.glob("*.pt"), last)}
        return {"summary.json": self.summary(), **files}

    def charges(self) -> Counter[tuple[str, str]]:
        ledgers = self.path.glob("ledgers/client_*.json")
        books = {path.name: json.loads(path.read_text())["runs"]["run"] for path in ledgers}
        return Counter(
            {(name, kind): line["charged"] for name in books for kind, line in books[name].items()}
        )


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise click.ClickException(complaint)


def check_ending(run: Run, unbroken: Run) -> str:
    summary = run.summary()
    require(summary["synthetic_images"] and not summary["left_out"], f"No set, or absences: {summary}")
    if privacy := summary["privacy"]:
        require(privacy["epsilon"] <= EPSILON, f"It spent ε = {privacy['epsilon']}")
        return f"finished with its set at ε = {privacy['epsilon']:.1f}, and no ledger fell"
    result = run.result()
    wrong = [name for name, value in unbroken.result().items() if result.get(name) != value]
    require(not wrong, f"These differ from the unbroken run's: {', '.join(wrong)}")
    return "finished, identical to the unbroken run"


def trial(kind: str, flags: list[str], kills: int, draws: random.Random, scratch: Path) -> Iterator[str]:
    """A line for each signal that stopped a run, and for each ending."""
    first = Run(scratch / "first", [*flags, "--rounds=1"])

    def new_run(name: str) -> Run:
        if kind == "extended":
            shutil.copytree(first.path, scratch / name)
        return Run(scratch / name, flags)

    if kind == "extended":
        first.sit()
    unbroken, began, done = new_run("unbroken"), time.monotonic(), 0
    unbroken.sit()
    longest_wait = 2 * (time.monotonic() - began) / KILLS_PER_RUN
    while done < kills:
        run = new_run(f"run-{draws.getrandbits(32):08x}")
        while True:
            before, how = run.charges(), draws.choice(SIGNALS)
            wait = draws.uniform(0, longest_wait) if done < kills else None
            stopped = run.sit(wait, how, early=draws.random() < EARLY_SHARE)
            require(not (fallen := before - run.charges()), f"Spent budget fell: {fallen}")
            if not stopped:
                break
            if kind == "extended":
                then, now = (fedglad.load_synthetic(one.path).images for one in (first, run))
                require(run.summary() == first.summary() and now.equal(then), "The finished result is lost")
            done += 1
            yield f"{done:3}  {how.name:8}after {run.newest()}"
        yield f"     {check_ending(run, unbroken)}"


def write_data(path: Path) -> None:
    """Three classes of the bundled sample."""
    sample, arrays = load_dataset(DataSettings()), dict[str, Any]()
    for name, split, count in (("train", sample.train, 360), ("test", sample.test, 60)):
        rows = (split.labels < 3).nonzero()[:, 0]
        rows = rows[:: len(rows) // count][:count]
        arrays |= {f"x_{name}": split.images[rows, 0].numpy(), f"y_{name}": split.labels[rows].numpy()}
    np.savez(path, **arrays)


@click.command(context_settings={"ignore_unknown_options": True}, help=__doc__)
@click.option("--kills", default=30, show_default=True)
@click.option("--moments", default=0, show_default=True, help="Seed of the moments and the signals.")
@click.argument("extra", nargs=-1, type=click.UNPROCESSED)
def main(kills: int, moments: int, extra: tuple[str, ...]) -> None:
    draws = random.Random(moments)
    with tempfile.TemporaryDirectory() as scratch:
        write_data(data := Path(scratch, "data.npz"))
        for place, (kind, own) in enumerate(KINDS.items()):
            (folder := Path(scratch, kind)).mkdir()
            flags = [*SMALL.split(), *own.split(), f"--data-path={data}", *extra]
            click.echo(f"{kind.capitalize()} runs")
            for line in trial(kind, flags, len(range(place, kills, len(KINDS))), draws, folder):
                click.echo(line)
    click.echo(f"Every run finished, after {kills} signals in all.")


if __name__ == "__main__":
    main()
