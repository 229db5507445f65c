"""No command replaces a file that it did not make."""

import shutil
from pathlib import Path

import pytest

from tests.fedglad.finished import command

STORED = Path(__file__).parents[2] / "stored" / "0.1.0"
MINE = b'{"format": 1, "about": "a year of work"}\n'
DDPM = "sample {stored}/ddpm/ddpm.safetensors --count 1 --sampling-steps 1"
DRAW = "generator sample {stored}/generator.safetensors --seeds 0"
AUDIT = "audit {stored}/exports/set.npz --data-path {stored}/data.npz"
SPLIT = "--data-path {stored}/data.npz --nworkers 2 --beta 100"


def words(line):
    return [word.format(stored=STORED) for word in line.split()]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("line", "files"),
    [
        (f"partition {SPLIT} --out data.npz", "data.npz"),
        (f"partition {SPLIT} --out a.json", "a.png"),
        (f"partition {SPLIT}", "partition.json"),
        ("export {stored}/run --out a.npz", "a.npz"),
        ("export {stored}/run --out a.npz", "a.json"),
        ("export {stored}/run --format png --out a", "a/manifest.json"),
        ("evaluate {stored}/run --out a.json", "a.json"),
        ("report {stored}/run --out a.html", "a.html"),
        (DDPM, "samples.png"),
        (f"{DDPM} --out a.npz", "a.npz"),
        (DRAW, "samples.png"),
        ("generator convert {stored}/generator.pkl --out a.safetensors", "a.safetensors"),
        (f"{AUDIT} --out a", "a/distances.png"),
        (f"{AUDIT} --out a", "a/audit.json"),
        ("sweep --preset tiny --out a", "a/results.csv a/grid.toml a/cells/basophil.png"),
        ("distill --preset tiny --out a", "a/config.toml"),
        ("train --out a", "a/model.safetensors"),
        ("generator train --out a", "a/generator.safetensors"),
        ("silo keys one two --address 127.0.0.1:9443 --out a", "a/server/server.key"),
    ],
)
def test_a_users_file_is_left_as_it_was(line, files):
    paths = set(map(Path, files.split()))
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(MINE)
    assert "Choose another --out" in command(*words(line), status=2)
    assert {path: path.read_bytes() for path in Path().rglob("*.*")} == dict.fromkeys(paths, MINE)


@pytest.mark.parametrize("line", [f"partition {SPLIT}", DDPM, DRAW, f"{AUDIT} --out a"])
def test_a_command_replaces_its_own_output(line):
    assert command(*words(line)).splitlines()[-1] == command(*words(line)).splitlines()[-1]


def test_a_runs_partition_is_not_the_commands():
    command(*words(f"distill {SPLIT} --method fedavg --rounds 1 --width 4 --local-epochs 1 --out a"))
    shutil.copy("a/partition.json", "before")
    command(*words(f"partition {SPLIT} --seed 1 --out a/partition.json"), status=2)
    assert Path("a/partition.json").read_bytes() == Path("before").read_bytes()
