import csv
import json
import multiprocessing
import os
import re
import signal
import statistics
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from fedglad.cli.main import main
from fedglad.sweeps import workers
from fedglad.sweeps.folder import SweepFolder
from tests.fedglad import manual, toy

DOCUMENTED = manual.example("mine.py")

MEETING = """
import os, pathlib, time

class Meeting(Moments):
    '''Goes on only once a second process has begun to measure, which cells run in turn never would.'''

    def measure(self, seed, position):
        pathlib.Path(f"here-{os.getpid()}").touch()
        for _ in range(1200):
            if len(list(pathlib.Path().glob("here-*"))) > 1:
                return super().measure(seed, position)
            time.sleep(0.1)
        raise TimeoutError
"""

FRAGILE = """
import os, pathlib, signal

class Fragile(ServerRate):
    '''Ends its second round as `fault` says, until there is a file called mended.'''

    def __init__(self, context, *, fault: str = "never"):
        super().__init__(context)
        self.fault = "never" if pathlib.Path("mended").exists() else fault

    def server(self, state, this):
        if this.number == 2 and self.fault == "raise":
            raise ValueError("=1+1")
        if this.number == 2 and self.fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if this.number == 2 and self.fault.isdecimal():
            os.kill(int(self.fault), signal.SIGTERM)
            signal.pause()
        return super().server(state, this)
"""

needs_signals = pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs POSIX signals")


def fedglad(*words):
    return CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)


def sweep(*words, **overrides):
    return fedglad("sweep", *toy.flags(Path.cwd(), space="p", **overrides), "--out", "s", *words)


def lines(name):
    with Path("s", name).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def run_folders():
    return [Path("s", line["folder"]) for line in lines("runs.csv")]


def test_an_outside_objective_through_a_parallel_sweep(outside):
    outside("mine", DOCUMENTED + MEETING)
    Path("sweep.toml").write_text(
        'objective = "mine:Meeting"\nobjective_options.thumbnails = [0, 5]\nseed = [0, 1]\n', "utf-8-sig"
    )
    words = ["--config", "sweep.toml", "--plugin", "mine:Meeting", "--parallel", 2]
    result = sweep(*words, eval_mode="S", objective=None)
    assert result.exit_code == 0, result.output

    runs = run_folders()
    accuracies = [json.loads((run / "summary.json").read_text())["global_accuracy"] for run in runs]
    for row, repeats in zip(lines("results.csv"), (accuracies[::2], accuracies[1::2]), strict=True):
        assert float(row["global_accuracy_mean"]) == pytest.approx(statistics.mean(repeats))
        assert float(row["global_accuracy_std"]) == pytest.approx(statistics.stdev(repeats))
        assert (row["runs"], row["ConvNet-w8/random_real_count"], row["seconds_count"]) == ("2", "2", "2")
    for name in ("results.md", "results.tex", "accuracy-by-objective.thumbnails.png"):
        assert f"Wrote {Path('s', name)}" in result.output

    # A cell is the run that `distill` makes of its settings, and both axes reach it.
    flags = toy.flags(Path.cwd(), space="p", seed=1, objective="mine:Moments")
    assert fedglad("distill", *flags, "--objective-options", "thumbnails=5", "--out", "one").exit_code == 0
    alone, *cells = (torch.load(run / "images_best.pt") for run in (Path("one"), *runs))
    assert [torch.allclose(alone, cell, atol=1e-3) for cell in cells] == [False, False, False, True]

    again = fedglad("sweep", "--config", "s/grid.toml", "--plugin", "mine:Meeting", "--out", "s", "--dry-run")
    assert "Cells: 4, of which finished: 4" in again.output


def test_a_cell_is_skipped_for_the_same_settings_data_and_source(outside):
    source = outside("mine", DOCUMENTED)
    assert sweep(method="mine:ServerRate").exit_code == 0
    [first] = run_folders()
    written = (first / "summary.json").stat().st_mtime_ns

    assert sweep("--seed", 0, 1, "--memory", 3, method="mine:ServerRate").exit_code == 0
    assert run_folders()[0] == first
    assert (first / "summary.json").stat().st_mtime_ns == written

    def finished(*words):
        result = fedglad(
            "sweep", "--config", "s/grid.toml", "--plugin", "mine:ServerRate", "--out", "s", *words
        )
        return result.stdout.count("finished  ")

    assert finished("--dry-run") == 2
    assert finished("--dry-run", "--method-options", "rate=1.0") == 2
    assert finished("--dry-run", "--method-options", "rate=2") == 0
    assert finished("--dry-run", "--lr-net", 0.01) == 0
    source.write_text(DOCUMENTED.replace("old + self.rate", "old - self.rate"))
    assert finished("--dry-run") == 0
    source.write_text(DOCUMENTED)
    assert finished("--dry-run") == 2
    with np.load("toy.npz") as stored:
        arrays = dict(stored)
    arrays["x_train"][0, 16, 16] ^= 1
    np.savez("toy.npz", **arrays)
    assert finished("--dry-run") == 0


@needs_signals
def test_cells_that_fail_stop_no_other_and_are_resumed(outside):
    outside("mine", DOCUMENTED + FRAGILE)
    words = ["--method-options", "fault=raise,kill,=../\\x|&"]
    result = sweep(*words, method="mine:Fragile", rounds=2)
    assert result.exit_code == 1
    assert "2 of 3 cells failed" in result.output
    raised, killed, sound = lines("runs.csv")
    assert (raised["status"], raised["error"]) == ("failed", "ValueError: =1+1")
    assert "signal 9" in killed["error"]
    assert "Traceback" in Path("s/logs", Path(raised["folder"]).name + ".log").read_text()
    assert (sound["status"], sound["method.fault"]) == ("finished", "'=../\\x|&")
    assert set(run_folders()) == set(Path("s/cells").iterdir())

    Path("mended").touch()
    assert sweep(*words, method="mine:Fragile", rounds=2).exit_code == 0
    assert len({line["global_accuracy"] for line in lines("runs.csv")}) == 1


@needs_signals
def test_an_interruption_ends_the_workers_and_writes_what_is_known(outside):
    outside("mine", DOCUMENTED + FRAGILE)
    result = sweep(
        "--method-options", f"fault=never,{os.getpid()}", "--parallel", 1, method="mine:Fragile", rounds=2
    )
    assert result.exit_code == 1
    assert "give the same command again" in result.output
    assert [line["status"] for line in lines("runs.csv")] == ["finished", "unfinished"]
    assert not multiprocessing.active_children()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--frac", 0.5, 2], "1 of 2 cells cannot run.*\n  frac=2: --frac cannot be"),
        (["--depth", 3, 6, "--seed", 0, 1], "2 of 4 cells.*\n.*depth=6 and 1 more: .*at least 64 px"),
        (["--best-by", "recall:cat", "--eval-mode", "S"], "cat"),
        (["--device", "cuda:99"], "cuda:99 is missing"),
    ],
)
def test_every_cell_is_checked_before_any_runs(words, message, outside):
    result = sweep(*words)
    assert result.exit_code == 2
    assert re.search(message, result.output)
    assert not Path("s").exists()


def test_a_folder_that_is_taken_is_left_alone(outside):
    Path("s").mkdir()
    Path("s/results.csv").write_text("mine")
    assert "something other than a sweep" in sweep().output
    with SweepFolder(Path("busy")).claimed():
        assert "Another process is using busy. Wait for that sweep" in sweep("--out", "busy").output
    assert Path("s/results.csv").read_text() == "mine"


@pytest.mark.parametrize(
    ("devices", "parallel", "cells", "expected"),
    [
        ([], None, 9, [("cuda:0", 2, 1), ("cuda:1", 2, 1), ("cuda:2", 2, 1)]),
        ([], None, 1, [("cuda:0", 8, 1)]),
        (["cuda:0", "cuda:2"], 3, 9, [("cuda:0", 2, 2), ("cuda:2", 2, 1), ("cuda:0", 2, 2)]),
        (["cpu"], None, 9, [("cpu", 4, 2)] * 2),
    ],
)
def test_slots_on_three_gpus_eight_cores_and_seven_gb(devices, parallel, cells, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    monkeypatch.setattr(workers, "memory_budget", lambda settings, device: 7e9 / 2)
    assert workers.choose_slots(devices, parallel, cells) == [workers.Slot(*slot) for slot in expected]


def test_a_private_sweeps_folder_holds_no_time_and_no_log(tmp_path):
    flags, out = toy.flags(tmp_path, method="fedavg", epsilon=5, lot_size=60), tmp_path / "sweep"
    result = CliRunner().invoke(main, ["sweep", *flags, "--out", str(out)])
    assert result.exit_code == 0, result.output
    assert not any("seconds" in table.read_text() for table in out.glob("*.csv"))
    [log] = tmp_path.rglob("*.log")
    assert log.parents[1] == tmp_path / "sweep.outside-guarantee"
    assert log.parents[1].stat().st_mode & 0o077 == 0
