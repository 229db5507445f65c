"""Run the experiments of docs/results.md, and print their tables.

Each run gets one thread, so that times compare. Finished runs are kept and stopped ones continue. To use more
cores, start the script once for each, with different patterns.
"""

import json
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import click
import torch

import fedglad
from fedglad.config.names import METHODS
from fedglad.evaluation.tables import BALANCED, CONTROLS, SYNTHETIC, headline
from fedglad.events import Event, Measurement
from fedglad.runs.folder import RunFolder

BETAS = (0.5, 0.05)
RESNET18, DINO = "timm/resnet18.a1_in1k", "facebook/dinov2-small"
OTHER_BACKBONES = f"timm/resnet50.a1_in1k,{DINO}"
TUNED: dict[str, dict[str, Any]] = {
    "fedprox": {"mu": 0.01},
    "feddm": {"space": "p", "iterations": 15, "batch_real": 64},
    "fedaf": {"space": "p", "iterations": 15, "batch_real": 64},
    "feddg": {"generator": "lean", "server_ipc": 10, "iterations": 40, "syn_steps": 10, "batch_syn": 50}
    | {
        "lr_teacher": 0.05,
        "lr_lr": 0,
        "local_epochs": 1,
        "lr_img": 0.1,
        "server_epochs": 30,
        "lr_server": 0.01,
    },
}
"""What each baseline changes in its defaults."""
PHOTOS: dict[str, tuple[str | None, dict[str, Any]]] = {
    "blood32": ("blood", {"res": 32}),
    "blood128": ("blood", {"res": 128}),
    "pacs": ("pacs", {"res": 32}),
    "cifar": ("cifar", {}),
    "sample": (None, {}),
}
"""Each row's data, as the option of this script that gives its path, and how it is read."""
SET_ALONE: dict[str, Any] = {"eval_mode": "S", "coresets": "none"}
CIFAR_PIXELS = 100 * 3 * 32 * 32 * 4 / 1e6
"""The MB of ten images a class."""


@dataclass(frozen=True)
class Experiment:
    table: str
    name: str
    options: dict[str, Any]
    seeds: int = 1
    data: str | None = None
    """The option of this script that gives the data's path. None is the bundled sample."""

    def folders(self, out: Path) -> list[Path]:
        return [out / f"{self.table}_{self.name}_{seed}" for seed in range(self.seeds)]


def experiments() -> Iterator[Experiment]:
    for name, (data, reading) in PHOTOS.items():
        yield Experiment("sets", name, reading, seeds=3, data=data)
        if name != "pacs":  # its sites are its clients
            yield Experiment("skew", name, reading | SET_ALONE | {"beta": 0.05}, seeds=3, data=data)
    spaces: dict[str, dict[str, Any]] = {"pixels": {"space": "p"}, "equal-bytes": {"storage": CIFAR_PIXELS}}
    for name, change in spaces.items():
        yield Experiment("spaces", name, SET_ALONE | change, seeds=3, data="cifar")
    for name, change in {"images": {}, "equal-bytes": {"storage": CIFAR_PIXELS}}.items():
        yield Experiment(
            "single", name, {"preset": "single-cifar10", "coresets": "none"} | change, data="cifar"
        )
    for beta in BETAS:
        for method in sorted(METHODS.entries.keys() - {"fedglad", "sums"}):
            options = {"method": method, "beta": beta} | (SET_ALONE if beta == 0.5 else {"eval_mode": "none"})
            yield Experiment("baselines", f"{method}-{beta}", options | TUNED.get(method, {}), seeds=3)
    one_shot = {"backbone": RESNET18, "eval_mode": f"S,{OTHER_BACKBONES}"}
    for data, ipc in (("blood", 1), ("pacs", 1), ("blood", 10)):
        yield Experiment("backbone", f"{data}-{ipc}", one_shot | {"ipc": ipc}, seeds=3, data=data)
    for beta in (0.05, 100):
        head = {"backbone": RESNET18, "beta": beta, "ipc": 1, "iterations": 0, "eval_mode": "none"}
        yield Experiment("head", f"blood-{beta}", head, seeds=3, data="blood")
    for data, dataset, epsilon in (
        ("fashion", "FashionMNIST", 1),
        ("cifar", "CIFAR10", 1),
        ("cifar", "CIFAR10", 10),
    ):
        options = {"preset": "private", "dataset": dataset, "epsilon": epsilon, "coresets": "none"}
        yield Experiment("private", f"{data}-{epsilon}", options, seeds=3, data=data)
    for name, backbone in {"resnet": RESNET18, "dino": DINO}.items():
        options = {"backbone": backbone, "ipc": 1, "epsilon": 1}
        yield Experiment("private", f"cifar-{name}", options, seeds=3, data="cifar")
        head = {"backbone": backbone, "ipc": 1, "iterations": 0, "eval_mode": "none"}
        yield Experiment("head", f"cifar-{name}", head, data="cifar")
    yield Experiment(
        "private", "blood", {"backbone": RESNET18, "ipc": 1, "epsilon": 10}, seeds=3, data="blood"
    )


def carry_out(folder: Path, options: dict[str, Any]) -> None:
    """Also note the CPU time up to the last round, which other work on the machine does not lengthen."""
    if RunFolder(folder).summary.exists():
        return
    unbroken, times = not folder.exists(), [time.process_time()]

    def watch(event: Event) -> None:
        if isinstance(event, Measurement) and event.name == "round":
            times.append(time.process_time())

    fedglad.distill(**options, out=folder, resume=True, listener=watch)
    if unbroken:
        folder.with_name(f"{folder.name}.seconds").write_text(str(times[-1] - times[0]))


def percent(fractions: Sequence[float]) -> str:
    spread = f" ± {100 * statistics.stdev(fractions):.1f}" if fractions[1:] else ""
    return f"{100 * statistics.mean(fractions):.1f}{spread}" if fractions else ""


def read(folder: Path) -> dict[str, Any]:
    """A run's summary, with its time, and the controls that a private run keeps apart."""
    summary = json.loads((folder / "summary.json").read_text())
    if (controls := RunFolder(folder).outside / "controls.json").exists():
        summary["evaluation"] = json.loads(controls.read_text())["evaluation"]
    timed = folder.with_name(f"{folder.name}.seconds")
    return summary | {"seconds": float(timed.read_text()) if timed.exists() else None}


def scores(runs: list[dict[str, Any]], network: str | None) -> list[str]:
    """The set and each control, by the figure that the verdict goes by."""
    rows = [run["evaluation"][network] for run in runs if network in run["evaluation"]]
    return [
        percent([figure["mean"] for row in rows if (figure := headline(row, kind))])
        for kind in (SYNTHETIC, *CONTROLS)
    ]


def row(name: str, runs: list[dict[str, Any]]) -> list[str]:
    def mean(key: str, scale: float = 1, digits: int = 0) -> str:
        values = [run[key] for run in runs if run.get(key)]
        return f"{statistics.mean(values) / scale:.{digits}f}" if values else ""

    figure = "global_balanced_accuracy" if runs[0]["figure"] == BALANCED else "global_accuracy"
    accuracies = [
        percent([run[figure] for run in runs]),
        *scores(runs, next(iter(runs[0]["evaluation"]), None)),
    ]
    costs = [
        mean("synthetic_images"),
        mean("stored_bytes", 1e6, 2),
        mean("upload_bytes", 1e6, 1),
        mean("seconds"),
    ]
    return [name, *accuracies, *costs, str(len(runs))]


def show(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    click.echo(f"\n{title}\n")
    for cells in (header, ["---"] * len(header), *rows):
        click.echo(f"| {' | '.join(cells)} |")


def show_tables(out: Path) -> None:
    tables: dict[str, dict[str, list[dict[str, Any]]]] = {}
    for experiment in experiments():
        if runs := [read(folder) for folder in experiment.folders(out) if (folder / "summary.json").exists()]:
            tables.setdefault(experiment.table, {})[experiment.name] = runs
    sets = ["Set", *CONTROLS.values()]
    header = ["Run", "Global model", *sets, "Images", "Stored, MB", "Upload, MB", "CPU, s", "Runs"]
    for title, table in tables.items():
        show(title, header, [row(name, runs) for name, runs in table.items()])
        for name, runs in table.items():
            if len(networks := runs[0]["evaluation"]) > 1:
                rows = [[network, *scores(runs, network)] for network in networks]
                show(f"{title}, {name}, by network", ["Network", *sets], rows)


@click.command(help=__doc__)
@click.argument("patterns", nargs=-1)
@click.option("--out", type=Path, default=Path("runs/results"), help="Where the runs are kept.")
@click.option("--quick", is_flag=True, help="Evaluate new runs on the first architecture alone.")
@click.option("--cifar", type=Path, help="CIFAR-10's files. Without them it is downloaded.")
@click.option("--blood", type=Path, help="The blood cells' archive.")
@click.option("--pacs", type=Path, help="PACS, as SITE/SPLIT/CLASS.")
@click.option("--fashion", type=Path, help="All of Fashion-MNIST. Without it, it is downloaded.")
def main(patterns: tuple[str, ...], out: Path, quick: bool, **paths: Path | None) -> None:
    torch.set_num_threads(1)
    for experiment in experiments():
        for seed, folder in enumerate(experiment.folders(out)):
            lacking = experiment.data in ("blood", "pacs") and not paths[experiment.data]
            if not lacking and any(fnmatch(folder.name, pattern) for pattern in patterns or ["*"]):
                click.echo(folder.name, err=True)
                options = experiment.options | {"data_path": paths.get(experiment.data or ""), "seed": seed}
                carry_out(
                    folder, ({"eval_mode": "S"} if quick and experiment.table == "sets" else {}) | options
                )
    show_tables(out)


if __name__ == "__main__":
    main()
