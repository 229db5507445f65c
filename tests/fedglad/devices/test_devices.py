"""Every command that takes --device, on a device that is not the CPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import safetensors.torch
import torch

from fedglad.config.files import read_config
from fedglad.runs.hardware import choose_device
from tests.fedglad.devices.commands import COMMANDS, arguments
from tests.fedglad.finished import command

ROOT = Path(__file__).parents[3]
SELDOM = {"distiller.require_finite", "ridge.colour_spread", "portable.<genexpr>"}
SELDOM |= {"scattering._morlets", "scattering._cosines"}
"""Every 25th step of a fit, once in a fit, and once for each filter."""
WITHOUT_CUDA = {"augmentation._warp", "split_backward.backward"}
"""MPS cannot differentiate a rotation or a scaling, so the CPU does."""


def python(*words, folder):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    return subprocess.run(
        [sys.executable, *words], cwd=folder, env=environment, capture_output=True, text=True
    )


def test_every_command_runs_on_the_stand_in(tmp_path, monkeypatch):
    """They share one test, since they share a process, and some need what others wrote."""
    result = python("-m", "tests.fedglad.devices.commands", folder=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    outcomes = {outcome["name"]: outcome for outcome in map(json.loads, result.stdout.splitlines())}
    failures = [f"{name}: {outcome['failure']}" for name, outcome in outcomes.items() if outcome["failure"]]
    assert not failures, "\n".join(failures)
    used = {name for name, outcome in outcomes.items() if outcome["operations"]}
    assert used == COMMANDS.keys() - {"sweep"}  # whose cell has a process of its own

    stalls = {name: outcome["stalls"].keys() - SELDOM for name, outcome in outcomes.items()}
    assert stalls.pop("train-private") == {"secret.noised"}  # secure noise is drawn and added on the host
    assert stalls.pop("augmented") == WITHOUT_CUDA
    assert stalls.pop("method-sums") == {"inversion._zoomed", "inversion._gradient"}  # likewise
    assert not {name: found for name, found in stalls.items() if found and name != "private"}

    monkeypatch.chdir(tmp_path)
    [cell] = Path("sweep/cells").iterdir()
    assert read_config(cell / "config.toml")["device"] == "standin:0"
    command(*arguments("train"), "--device", "cpu", "--out", "cpu")
    there, here = (safetensors.torch.load_file(f"{run}/model.safetensors") for run in ("train", "cpu"))
    torch.testing.assert_close(there, here, rtol=1e-3, atol=1e-4)


def test_only_send_copies_asynchronously():
    """On MPS, such a copy of a temporary tensor can read freed memory, without any error."""
    sources = [path for package in ("fedglad", "stylegan_xl") for path in (ROOT / package).rglob("*.py")]
    assert [path.name for path in sources if "non_blocking" in path.read_text("utf-8")] == ["devices.py"]


def test_cuda_convolves_in_full_float32(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    choose_device("cuda")
    assert not torch.backends.cudnn.allow_tf32
