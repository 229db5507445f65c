import numpy as np
import pytest
import torch
from click.testing import CliRunner
from PIL import Image

import stylegan_xl
from fedglad.cli.main import main
from fedglad.runs.grids import GAP, SMALLEST_CELL
from tests.stylegan_xl.snapshots import assert_same, dumps, official, tiny

STEP = SMALLEST_CELL + GAP


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tiny.pkl").write_bytes(dumps({"G_ema": official(tiny())}))

    def run_command(line, status=0):
        result = CliRunner().invoke(main, ["generator", *line.split()], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    return run_command


def cell(path, row, column):
    top, left = GAP + row * STEP, GAP + column * STEP
    with Image.open(path) as grid:
        return np.asarray(grid, dtype=int)[top : top + SMALLEST_CELL, left : left + SMALLEST_CELL]


def test_info_lists_every_cut(run):
    lines = [line.split() for line in run("info tiny.pkl").splitlines()]
    assert ["Images", "3x16x16"] in lines
    assert ["0", "6x24x24", "L0_24_6", "3x3"] in lines
    assert lines[-1] == ["3", "6x16x16", "L3_16_3", "1x1"]


def test_convert(run):
    assert "tiny.safetensors" in run("convert tiny.pkl --out new/tiny.safetensors")
    assert_same(stylegan_xl.load("new/tiny.safetensors"), tiny())
    run("convert compact --set seed=5 --set img-channels=1 --set channels=4 --out grey.safetensors")
    assert_same(
        stylegan_xl.load("grey.safetensors"),
        stylegan_xl.create("compact", seed=5, img_channels=1, channels=4),
    )


def test_a_cell_depends_on_its_seed_and_class_alone(run):
    run("sample tiny.pkl --seeds 0,4-6")
    run("sample tiny.pkl --seeds 5 --classes 1 --out one.png")
    with Image.open("samples.png") as grid:
        assert grid.size == (4 * STEP + GAP, 3 * STEP + GAP)
    alone = cell("one.png", 0, 0)
    alike = [(r, c) for r in range(3) for c in range(4) if abs(cell("samples.png", r, c) - alone).max() <= 1]
    assert alike == [(1, 2)]


def test_full_truncation_draws_the_average_image(run):
    generator = tiny(classes=0, img_channels=1)
    stylegan_xl.save(generator, "grey.safetensors")
    run("sample grey.safetensors --truncation 0")
    average = generator.synthesis(torch.zeros(1, generator.num_ws, generator.w_dim))[0, 0]
    assert abs(cell("samples.png", 0, 7)[::4, ::4] - (127.5 * (average + 1)).clamp(0, 255).numpy()).max() <= 1


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("info absent.pkl", "absent.pkl is not a file"),
        ("info random:absent", "Choose from lean, compact"),
        ("info tiny.pkl --set channels=3", "untrained generators only"),
        ("info compact --set channels", "NAME=NUMBER"),
        ("info compact --set source=1", "knows no source"),
        ("info compact --set resolution=28", "16, 32"),
        ("convert tiny.pkl --out tiny.pkl", "must end in .safetensors"),
        ("sample tiny.pkl --out tiny.pkl", "must end in .png"),
        ("sample tiny.pkl --seeds 5-2", "rising ranges"),
        ("sample tiny.pkl --seeds 0-99999999999", "at most 4096"),
        ("sample tiny.pkl --seeds 0-2000", "fewer --seeds"),
        ("sample tiny.pkl --classes 3", "from 0 to 2"),
        ("sample tiny.pkl --truncation nan", "--truncation"),
        ("sample compact --set classes=0 --classes 1", "unconditional"),
    ],
)
def test_bad_input_gets_a_message(run, line, message):
    assert message in run(line, status=2)
