"""Run the experiments of docs/results.md and docs/privacy.md, and print their tables.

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
from fedglad.events import Event, Measurement

BETAS = (0.5, 0.05)
TUNED: dict[str, dict[str, Any]] = {
    "fedprox": {"mu": 0.01},
    "feddm": {"space": "p", "iterations": 15, "batch_real": 64},
    "fedaf": {"space": "p", "iterations": 15, "batch_real": 64},
    "feddg": {
        "space": "p",
        "iterations": 10,
        "syn_steps": 3,
        "lr_teacher": 0.05,
        "lr_lr": 0,
        "local_epochs": 1,
    }
    | {"pool": "all", "budget": 1000, "server_epochs": 10, "lr_server": 0.01},
}
"""What each baseline changes in its defaults, having done better with it on validation data."""
ABLATIONS: dict[str, dict[str, Any]] = {
    "before-steps": {"iterations": 0},
    "pixels": {"space": "p", "iterations": 70},  # a step on pixels costs about a third of one on latents
}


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
    for beta in BETAS:
        for method in METHODS.entries:
            pool = "none" if beta != 0.5 else "narrow" if method == "fedglad" else "S"
            options = {"method": method, "beta": beta, "eval_mode": pool} | TUNED.get(method, {})
            yield Experiment("sample", f"{method}-{beta}", options, seeds=3)
    for name, change in ABLATIONS.items():
        yield Experiment("ablation", name, {"eval_mode": "S", **change}, seeds=3)
    for beta in BETAS:
        for method in ("fedglad", "fedavg"):
            options = {"preset": "cpu-cifar10", "method": method, "beta": beta}
            yield Experiment("cifar", f"{method}-{beta}", options, data="cifar")
    for tiles in (1, 4):
        yield Experiment(
            "single", f"tiles-{tiles}", {"preset": "single-cifar10", "tiles": tiles}, data="cifar"
        )
    for data, dataset in {"fashion": "FashionMNIST", "cifar": "CIFAR10"}.items():
        for epsilon in (1, 10):
            options = {"preset": "private", "dataset": dataset, "epsilon": epsilon}
            yield Experiment("private", f"{data}-{epsilon}", options, data=data)


def carry_out(folder: Path, options: dict[str, Any]) -> None:
    """Also note the CPU time up to the last round, which other work on the machine does not lengthen."""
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
    if (controls := folder / "outside-guarantee/controls.json").exists():
        summary["evaluation"] = json.loads(controls.read_text())["evaluation"]
    timed = folder.with_name(f"{folder.name}.seconds")
    return summary | {"seconds": float(timed.read_text()) if timed.exists() else None}


def scores(runs: list[dict[str, Any]], network: str) -> list[str]:
    return [
        percent([run["evaluation"][network][kind]["mean"] for run in runs])
        for kind in ("synthetic", "random_real")
    ]


def row(name: str, runs: list[dict[str, Any]]) -> list[str]:
    def mean(values: Iterator[float]) -> float:
        return statistics.mean(list(values))

    times = [run["seconds"] for run in runs if run["seconds"]]
    network = next(iter(runs[0]["evaluation"]), None)
    return [
        name,
        percent([run["global_accuracy"] for run in runs]),
        *(scores(runs, network) if network else ["", ""]),
        f"{mean(run['synthetic_images'] for run in runs):.0f}",
        str(runs[0]["rounds"]),
        f"{mean(run['upload_bytes'] for run in runs) / 1e6:.1f}",
        f"{statistics.mean(times):.0f}" if times else "",
        str(len(runs)),
    ]


def show(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    click.echo(f"\n{title}\n")
    for cells in (header, ["---"] * len(header), *rows):
        click.echo(f"| {' | '.join(cells)} |")


def show_tables(out: Path) -> None:
    tables: dict[str, dict[str, list[dict[str, Any]]]] = {}
    for experiment in experiments():
        if runs := [read(folder) for folder in experiment.folders(out) if (folder / "summary.json").exists()]:
            tables.setdefault(experiment.table, {})[experiment.name] = runs
    header = [
        "Run",
        "Global model",
        "Set",
        "Random real",
        "Images",
        "Rounds",
        "Upload, MB",
        "CPU, s",
        "Runs",
    ]
    for title, table in tables.items():
        show(title, header, [row(name, runs) for name, runs in table.items()])
        for name, runs in table.items():
            if len(networks := runs[0]["evaluation"]) > 1:
                rows = [[network, *scores(runs, network)] for network in networks]
                show(f"{title}, {name}, by network", ["Network", "Set", "Random real"], rows)


@click.command(help=__doc__)
@click.argument("patterns", nargs=-1)
@click.option("--out", type=Path, default=Path("runs/results"), help="Where the runs are kept.")
@click.option("--cifar", type=Path, help="CIFAR-10's files. Without them it is downloaded.")
@click.option("--fashion", type=Path, help="All of Fashion-MNIST. Without it, it is downloaded.")
def main(patterns: tuple[str, ...], out: Path, **paths: Path | None) -> None:
    torch.set_num_threads(1)
    for experiment in experiments():
        for seed, folder in enumerate(experiment.folders(out)):
            if any(fnmatch(folder.name, pattern) for pattern in patterns or ["*"]):
                click.echo(folder.name, err=True)
                carry_out(
                    folder, experiment.options | {"data_path": paths.get(experiment.data or ""), "seed": seed}
                )
    show_tables(out)


if __name__ == "__main__":
    main()
