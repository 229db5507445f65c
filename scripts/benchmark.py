"""Time fedglad, and print a Markdown table of ratios from this one run. It needs an idle machine.

    python -m scripts.benchmark [--against COMMIT] [--device cuda] [CASE ...]

Every figure comes from a process of its own. With --against, that commit is the commands' baseline.
"""

import io
import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np

ROOT = Path(__file__).resolve().parents[1]
ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
UNITS = {"s": 1, "minutes": 60, "hours": 3600, "days": 86400, "MB": 1, "GB": 1000}
ONE_SET = "--method feddm --nworkers 1 --rounds 1 --ipc 10 --space p --iterations 1 --eval-mode none"
BRIEF = "--rounds 1 --iterations 8 --local-epochs 1 --server-epochs 1 --width 8 --beta 100 --eval-mode none"


class Row(NamedTuple):
    what: str
    figure: float
    baseline: float | None
    unit: str
    target: str = ""

    def __str__(self) -> str:
        figure, baseline = ("" if x is None else f"{x:.3g} {self.unit}" for x in (self.figure, self.baseline))
        ratio = f"{self.figure / self.baseline:.2f}×" if self.baseline and self.unit != "%" else ""
        return f"| {self.what} | {figure} | {baseline} | {ratio} | {self.target} |"


class Ran(NamedTuple):
    seconds: float
    peak_gb: float
    output: str
    folder: Path

    @property
    def summary(self) -> dict[str, Any]:
        return json.loads((self.folder / "summary.json").read_text(encoding="utf-8"))


@dataclass(frozen=True)
class Version:
    """A folder that holds the two packages."""

    tree: Path
    scratch: Path
    device: str

    def python(self, *words: object, environment: dict[str, str] | None = None) -> Ran:
        variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (self.tree, ROOT)))}
        began = time.perf_counter()
        with tempfile.TemporaryFile("w+", encoding="utf-8") as log:
            process = subprocess.Popen(
                [sys.executable, *map(str, words)],
                cwd=self.scratch,
                env=variables | (environment or {}),
                stdout=log,
                stderr=log,
            )
            _, process.returncode, usage = os.wait4(process.pid, 0)
            log.seek(0)
            output = log.read()
        if process.returncode:
            raise click.ClickException(output[-1000:])
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return Ran(time.perf_counter() - began, peak / 1e9, output, self.scratch)

    def command(self, line: str, *paths: object, ranks: int = 1, one_thread: bool = False) -> Ran:
        """A command that writes a run."""
        folder = Path(tempfile.mkdtemp(dir=self.scratch), "run")
        torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"]
        words = "-m", "fedglad", *line.split(), *paths, "--device", self.device, "--out", folder
        ran = self.python(*torchrun * (ranks > 1), *words, environment=ONE_THREAD if one_thread else None)
        return ran._replace(folder=folder)


@dataclass(frozen=True)
class Bench:
    now: Version
    earlier: Version | None
    photos: Path | None
    seconds: float = 2.0
    """For each single step."""

    def both(self, measure: Callable[[Version], dict[str, float]]) -> dict[str, tuple[float, float | None]]:
        for version in filter(None, (self.now, self.earlier)):
            _build_kernels(version)
        before = measure(self.earlier) if self.earlier else {}
        return {name: (figure, before.get(name)) for name, figure in measure(self.now).items()}

    @property
    def photo_flags(self) -> tuple[object, ...]:
        if self.photos is None:
            raise click.ClickException("It needs --photos.")
        return "--res", 128, "--data-path", self.photos


@cache
def _build_kernels(version: Version) -> None:
    version.command("distill --preset tiny --rounds 1 --eval-mode none")


def distill(bench: Bench) -> Iterator[Row]:
    def measure(version: Version) -> dict[str, float]:
        ran = version.command("distill")
        return {"seconds": ran.seconds, "peak": ran.peak_gb}

    figures = bench.both(measure)
    yield Row("`fedglad distill`", *figures["seconds"], "s", "0.7×")
    yield Row("Its peak memory", *figures["peak"], "GB", "1.2 GB")


def photos_estimated(bench: Bench) -> Iterator[Row]:
    def measure(version: Version) -> dict[str, float]:
        output = version.command("distill --dry-run", *bench.photo_flags, one_thread=True).output
        lines = re.findall(r"^(Time|Upload) +([\d.]+) (\w+)", output, re.MULTILINE)
        return {name: float(number) * UNITS[unit] for name, number, unit in lines}

    figures = bench.both(measure)
    now, before = figures["Time"]
    yield Row("Photos at 128 px on one thread, estimated", now / 60, before and before / 60, "min", "0.25×")
    yield Row("Their uploads, estimated", *figures["Upload"], "MB", "50 MB")


def photos(bench: Bench) -> Iterator[Row]:
    ran = bench.now.command("distill", *bench.photo_flags)
    yield Row("Photos at 128 px", ran.seconds / 60, None, "min")
    yield Row("Their uploads", ran.summary["upload_bytes"] / 1e6, None, "MB", "50 MB")


def evaluate(bench: Bench) -> Iterator[Row]:
    def measure(version: Version) -> dict[str, float]:
        run = version.command(f"distill {ONE_SET}").folder
        knows_coresets = "--coresets" in version.python("-m", "fedglad", "evaluate", "--help").output
        flags = ["--eval-mode=narrow", f"--device={version.device}", *["--coresets=none"] * knows_coresets]
        flags.append("--dsa-strategy=color_crop_cutout_flip_scale_rotate")  # so that no version chooses one
        return {"seconds": version.python("-m", "fedglad", "evaluate", run, *flags).seconds}

    yield Row(
        "100 images and a random control, on five networks", *bench.both(measure)["seconds"], "s", "0.5×"
    )


def resnet20(bench: Bench) -> Iterator[Row]:
    def measure(version: Version, flags: str = "") -> dict[str, float]:
        ran = version.command(f"train --model resnet20 --epochs 4 {flags}")
        return {"seconds": ran.seconds, "accuracy": 100 * ran.summary["accuracy"]}

    dense, sparse = bench.both(measure), measure(bench.now, "--keep 0.2 --interleave")
    yield Row("`train --model resnet20 --epochs 4`", *dense["seconds"], "s", "1×")
    yield Row("Its accuracy", *dense["accuracy"], "%", "85%")
    yield Row(
        "With `--keep 0.2 --interleave`, against dense", sparse["seconds"], dense["seconds"][0], "s", "1×"
    )
    yield Row("Its accuracy", sparse["accuracy"], dense["accuracy"][0], "%", "1.5 points less")


def torchrun(bench: Bench) -> Iterator[Row]:
    _build_kernels(bench.now)
    line = "distill --objective clusters --rounds 4 --eval-mode S --budget 300"
    one, two = (bench.now.command(line, ranks=ranks, one_thread=True) for ranks in (1, 2))
    if len({(ran.folder / "images_best.pt").read_bytes() for ran in (one, two)}) > 1:
        raise click.ClickException("The sets differ.")
    alone, spread = (sum(ran.summary["seconds"].values()) for ran in (one, two))
    yield Row("Rounds and evaluation on two ranks, against one", spread, alone, "s", "0.59×")
    yield Row("The whole command", two.seconds, one.seconds, "s")


def growth(bench: Bench) -> Iterator[Row]:
    def run(clients: int = 100, images: int = 30_000, classes: int = 2) -> tuple[float, float]:
        pixels = np.random.default_rng(0).integers(0, 256, (images, 32, 32), dtype=np.uint8)
        np.savez(path := bench.now.scratch / "noise.npz", images=pixels, labels=np.arange(images) % classes)
        ran = bench.now.command(f"distill {BRIEF} --nworkers {clients} --data-path", path)
        return sum(ran.summary["seconds"].values()), ran.peak_gb

    _build_kernels(bench.now)
    seconds, peak = run()
    for name, size in {"clients": 1000, "images": 300_000, "classes": 20}.items():
        more_seconds, more_peak = run(**{name: size})
        yield Row(f"A round with {size:,} {name}, against a tenth", more_seconds, seconds, "s", "10×")
        yield Row("Its peak memory", more_peak, peak, "GB", "10×")


def steps(rows: dict[str, tuple[str, str]], bench: Bench, earlier: bool = False) -> Iterator[Row]:
    """`rows` has the words and the target for each of the steps in benchmark_steps.py."""

    def race(version: Version, step: str) -> tuple[float, float]:
        ran = version.python("-m", "scripts.benchmark_steps", step, version.device, bench.seconds)
        times = json.loads(ran.output.splitlines()[-1])
        return 1000 * times["ours"], 1000 * times["baseline"]

    for step, (what, target) in rows.items():
        yield Row(what, *race(bench.now, step), "ms", target)
        if earlier and bench.earlier:
            yield Row("The same, at the earlier commit", *race(bench.earlier, step), "ms")


COMPACT = {"compact": ("`compact` from cut 2, 32 images, against its bare convolutions", "2.5×")}
CIFAR10 = {"cifar10": ("`cifar10` from cut 5, 2 images, against its bare convolutions", "1.25×")}
BACKBONE = {
    "backbone": ("Frozen ResNet-18, 8 images, against eager channels-last", "0.67×"),
    "backbone-gradient": ("The same, with the gradient to the images", "0.67×"),
}
SPARSE = {
    "sparse-backward": (
        "ResNet18's backward pass at `--keep 0.2`, against dense",
        "0.7×, for 15% interleaved",
    ),
    **{
        f"sparse-{x}": (f"A whole step of {x}", "1×") for x in ("ConvNet-w32", "ConvNet-w128", "ResNet18-w32")
    },
}
NETWORKS = {
    "convnet": ("ConvNet-w32, forward and backward on 50 images, against eager", ""),
    "convnet-wide": ("ConvNet-w128 on 256", ""),
}
TEXTBOOK = {f"{x}-textbook": (f"`{x}`, against the textbook", "") for x in ("compact", "cifar10")}

CASES: dict[str, tuple[Callable[[Bench], Iterator[Row]], str]] = {
    "distill": (distill, "2 min, and 3 more with --against"),
    "photos-estimated": (photos_estimated, "1 min; needs --photos"),
    "evaluate": (evaluate, "1 min, and 2 more with --against"),
    "compact": (partial(steps, COMPACT, earlier=True), "10 s"),
    "cifar10": (partial(steps, CIFAR10, earlier=True), "15 s"),
    "backbone": (partial(steps, BACKBONE), "20 s; downloads a ResNet-18"),
    "torchrun": (torchrun, "2 min"),
    "resnet20": (resnet20, "2 min, and 1 more with --against"),
    "sparse": (partial(steps, SPARSE), "30 s"),
    "growth": (growth, "2 min"),
    "networks": (partial(steps, NETWORKS), "15 s"),
    "textbook": (partial(steps, TEXTBOOK), "1 min"),
    "photos": (photos, "6 min; needs --photos"),
}
ONLY_BY_NAME = ("textbook", "photos")


def checked_out(commit: str, folder: Path) -> Path:
    archive = subprocess.run(
        ["git", "archive", commit, "fedglad*", "stylegan_xl"], cwd=ROOT, capture_output=True
    )
    if archive.returncode:
        raise click.BadParameter(archive.stderr.decode().strip(), param_hint="--against")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder)
    return folder


def print_table(names: list[str], bench: Bench) -> bool:
    """Whether every case ran. One that fails does not stop the others."""
    click.echo("| Case | Figure | Baseline | Ratio | Target |\n|---|---|---|---|---|")
    failures = []
    for name in names:
        try:
            for row in CASES[name][0](bench):
                click.echo(row)
        except click.ClickException as error:
            failures.append(f"\n{name} did not run. {error.message}")
    click.echo("".join(failures), err=True, nl=bool(failures))
    return not failures


@click.command(
    help=__doc__,
    epilog=f"\b\nThe cases, with rough times on two cores. {' and '.join(ONLY_BY_NAME)} run only if named.\n"
    + "\n".join(f"  {name:18}{duration}" for name, (_, duration) in CASES.items()),
)
@click.option("--against", metavar="COMMIT", help="An earlier commit, to time beside the present code.")
@click.option("--device", default="cpu", show_default=True)
@click.option("--photos", type=click.Path(exists=True, path_type=Path), help="A dataset of 128 px or more.")
@click.argument("names", nargs=-1, type=click.Choice(list(CASES)), metavar="[CASE ...]")
def main(against: str | None, device: str, photos: Path | None, names: tuple[str, ...]) -> None:
    usual = [name for name in CASES if name not in ONLY_BY_NAME and (photos or "photos" not in name)]
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        earlier = Version(checked_out(against, scratch / "earlier"), scratch, device) if against else None
        bench = Bench(Version(ROOT, scratch, device), earlier, photos and photos.absolute())
        sys.exit(not print_table(list(names) or usual, bench))


if __name__ == "__main__":
    main()
