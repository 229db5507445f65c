"""Give the readers damaged files. Each may only succeed, or refuse with one of our own errors.

    python -m scripts.fuzz [READERS] [--seconds 60] [--first 0]

A case is a reader and a seed, and starts from the samples in tests/stored/. What is read is also used: a
generator draws an image, a run continues, and an upload goes through its round. It needs Linux.
"""

import contextlib
import faulthandler
import itertools
import resource
import shutil
import signal
import struct
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from random import Random

import click
import numpy as np
import psutil
import torch

import fedglad
import stylegan_xl
from fedglad.commands.train import run_training
from fedglad.config.classify import ClassifySettings
from fedglad.config.data import DataSettings
from fedglad.config.distill import DistillSettings
from fedglad.config.files import read_config
from fedglad.core.meter import UNWATCHED, Meter
from fedglad.core.records import Record
from fedglad.data.loading import load_dataset
from fedglad.events import ignore
from fedglad.federation.messages import Exchange, Request, Upload
from fedglad.federation.methods.base import Method, Round
from fedglad.federation.validation import LeftOut, UploadValidator
from fedglad.runs.distill.plan import make_plan
from fedglad.silos.engine import read_reply
from fedglad.silos.protocol import Reply
from scripts import mutations
from stylegan_xl.errors import StyleGanError

SAMPLES = Path(__file__).resolve().parents[1] / "tests" / "stored" / version("fedglad")
READERS = ("pickle", "generator", "checkpoint", "training", "idx", "message")
REFUSALS = (fedglad.FedgladError, StyleGanError, LeftOut)
LONGEST_REFUSAL = 1000


class Cases:
    """They work in the current folder, which must be empty."""

    def __init__(self) -> None:
        shutil.copytree(SAMPLES, Path(), dirs_exist_ok=True)

    def run(self, reader: str, seed: int) -> str:
        """Either "read" or "refused". Any error that gets out is a fault."""
        self.draws = Random(f"{reader} {seed}")
        try:
            getattr(self, reader)()
        except REFUSALS as refusal:
            if not 0 < len(str(refusal)) < LONGEST_REFUSAL or "Out of memory" in str(refusal):
                raise AssertionError(f"an unclear refusal: {str(refusal)[:200]}") from refusal
            return "refused"
        return "read"

    def pickle(self) -> None:
        self._generator(Path("generator.pkl"), mutations.instructions)

    def generator(self) -> None:
        self._generator(Path("generator.safetensors"), mutations.safetensors)

    def checkpoint(self) -> None:
        run = _copy("run")
        self._checkpoint(self.draws.choice(sorted(run.glob("checkpoints/*"))))
        if self.draws.random() < 0.5:
            fedglad.export(run, latents=True)
        else:
            fedglad.distill(out=run, resume=True, rounds=2)

    def training(self) -> None:
        run = _copy("plain")
        *_, middle, last = sorted(run.glob("checkpoints/*"))
        for path in (last, run / "summary.json"):
            path.unlink()
        self._checkpoint(middle)
        run_training(ClassifySettings.resolve({"out": run, "resume": True}))

    def idx(self) -> None:
        folder, arrays = Path("idx"), np.load("data.npz")
        folder.mkdir(exist_ok=True)
        for split in ("train", "test"):
            images, labels = arrays[f"x_{split}"][:, 0], arrays[f"y_{split}"].astype(np.uint8)
            for name, array in (("images-idx3", images), ("labels-idx1", labels)):
                header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
                (folder / f"{split}-{name}-ubyte").write_bytes(header + array.tobytes())
        path = self.draws.choice(sorted(folder.iterdir()))
        path.write_bytes(self._damaged(path.read_bytes(), mutations.idx))
        load_dataset(DataSettings(data_path=folder))

    def message(self) -> None:
        turn = Record.load(min(Path("run/checkpoints").glob("client_*")))
        whole = (Reply(examples=24).record() | turn.section("upload").under("upload")).encode()
        _, upload = read_reply(self._damaged(whole, mutations.safetensors, mutations.record), max_upload=1)
        if upload is None:
            raise LeftOut("it sent no upload")

        def ask(exchange: Exchange, content: Record, meter: Meter) -> list[Upload]:
            UploadValidator(method).check(Request(1, exchange, content), upload)
            return [Upload(0, 24, upload)]

        method = self._method
        method.server(method.start(), Round(1, ask, method.context.seed, UNWATCHED))

    @cached_property
    def _method(self) -> Method:
        settings = DistillSettings.resolve(read_config(Path("run/config.toml")), {"server_epochs": 1})
        return make_plan(settings, ignore).method

    def _checkpoint(self, path: Path) -> None:
        path.write_bytes(self._damaged(path.read_bytes(), mutations.safetensors, *[mutations.record] * 2))
        Record.load(path)  # a run would pass over a file that this refuses

    def _generator(self, sample: Path, mutation: mutations.Mutation) -> None:
        (path := sample.with_stem("damaged")).write_bytes(self._damaged(sample.read_bytes(), mutation))
        network = stylegan_xl.load(path)
        network.synthesis(network.mapping(torch.ones(1, network.z_dim), [0] if network.c_dim else None))

    def _damaged(self, content: bytes, *aware: mutations.Mutation) -> bytes:
        return (mutations.raw if self.draws.random() < 0.2 else self.draws.choice(aware))(content, self.draws)


def _copy(run: str) -> Path:
    shutil.rmtree("damaged", ignore_errors=True)
    return Path(shutil.copytree(run, "damaged"))


class TooSlow(BaseException):
    """Not an Exception, so that no reader can take it for damage."""


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Of processor time. Native code cannot be interrupted, so if that hangs the process ends."""

    def interrupt(*_: object) -> None:
        raise TooSlow(f"over {seconds} s")

    signal.signal(signal.SIGPROF, interrupt)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    faulthandler.dump_traceback_later(20 * seconds, exit=True)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        faulthandler.cancel_dump_traceback_later()


def fuzz(attempt: Callable[[int], str], first: int, seconds: float, limit: float) -> Counter[str]:
    """Each kind of fault, told by the last of our own lines that it passed, is printed once."""
    outcomes, seen, end = Counter[str](), set(), time.process_time() + seconds
    for seed in itertools.takewhile(lambda _: time.process_time() < end, itertools.count(first)):
        try:
            with time_limit(limit):
                outcomes[attempt(seed)] += 1
        except (Exception, TooSlow) as error:
            outcomes["faults"] += 1
            frames = traceback.extract_tb(error.__traceback__)
            last = next(frame for frame in reversed(frames) if "site-packages" not in frame.filename)
            if (kind := f"{type(error).__name__} at {last.filename}:{last.lineno}") not in seen:
                seen.add(kind)
                click.echo(f"  seed {seed}: {kind}: {ascii(str(error))[:200]}")
    return outcomes


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("readers", nargs=-1, type=click.Choice(READERS))
@click.option("--seconds", default=60.0, help="Processor time for each reader.")
@click.option("--first", default=0, help="The first seed.")
@click.option("--limit", default=10.0, help="Processor seconds for one case.")
@click.option("--memory", default=1.5, help="The GB that cases may add to the process's address space.")
def main(readers: tuple[str, ...], seconds: float, first: int, limit: float, memory: float) -> None:
    faulthandler.enable()
    torch.set_num_threads(1)
    faults = 0
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        cases = Cases()
        fedglad.distill(config="run/config.toml")  # imports and kernels count towards neither limit
        cap = psutil.Process().memory_info().vms + int(memory * 1e9)
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        for reader in readers or READERS:
            outcomes = fuzz(partial(cases.run, reader), first, seconds, limit)
            counts = ", ".join(f"{outcomes[name]:,} {name}" for name in ("read", "refused", "faults"))
            click.echo(f"{reader}: {counts}")
            faults += outcomes["faults"]
    raise SystemExit(faults > 0)


if __name__ == "__main__":
    main()
