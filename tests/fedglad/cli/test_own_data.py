"""From a folder to an export, as someone with their own images would go."""

import json

import numpy as np

import fedglad
from tests.fedglad import toy
from tests.fedglad.data.making import noise, write
from tests.fedglad.finished import command


def test_twelve_bit_scans_at_128_px_with_a_corrupt_file_and_a_rare_class(tmp_path):
    def scan(number, bright):
        return noise(130 + number, 140, seed=number) * np.uint16(4) + np.uint16(3000 * bright)

    files = {f"{name}/{n}.png": scan(n, name == "ill") for name in ("ill", "well") for n in range(16)}
    files |= {"rare/0.png": scan(0, True), "ill/cut.png": b"\x89PNG"}
    options = toy.options(space="p", res=128, nworkers=1, width=4, ipc=1, eval_mode="S")
    flags = [f"--{name}={value}" for name, value in options.items()]
    printed = command(
        "distill", "--data-path", write(tmp_path / "scans", files), *flags, "--out", tmp_path / "run"
    )
    assert "ill/cut.png" in printed
    assert "The set has no images of 'rare'" in printed
    assert str(tmp_path / "run/report.html") in printed
    command("export", tmp_path / "run", "--format=png", "--out", tmp_path / "png")
    dataset = fedglad.load_synthetic(tmp_path / "png")
    (ill, first), (well, second) = dataset
    assert (ill.shape, dataset.classes[first], dataset.classes[second]) == ((1, 128, 128), "ill", "well")
    assert well.mean() < 0.3 < 0.7 < ill.mean()
    assert "4095 as white" in json.loads((tmp_path / "png/manifest.json").read_text())["preprocessing"]
