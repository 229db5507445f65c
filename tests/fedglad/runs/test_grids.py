import numpy as np
import pytest
import torch
from PIL import Image

import fedglad
from fedglad.config.data import SIDES
from fedglad.federation.state import Origin
from fedglad.runs.distill import selection
from fedglad.runs.grids import save_class_grid
from fedglad.runs.report import galleries
from fedglad.runs.sets import RoundSet, SetStore
from fedglad.training.examples import ImageSet
from tests.fedglad import toy
from tests.fedglad.finished import command, copy


def test_a_grid_has_a_row_for_each_class(tmp_path):
    images = torch.tensor([0.0, 0.2, 0.4]).view(3, 1, 1, 1).expand(3, 1, 32, 32)
    save_class_grid(images, torch.tensor([5, 1, 5]), tmp_path / "grid.png")
    assert np.asarray(Image.open(tmp_path / "grid.png"))[33::66, 33::66].tolist() == [[51, 255], [0, 102]]


@pytest.mark.parametrize(("side", "channels"), list(zip(SIDES, (3, 1, 3, 1, 3), strict=True)))
def test_pictures_come_out_at_every_size_in_grey_and_colour(side, channels, made, tmp_path):
    run, mean, std = made("plain"), [0.4, 0.5, 0.6][:channels], [0.2, 0.3, 0.25][:channels]
    folder = copy(run, tmp_path / "run", data=run.summary["data"] | {"mean": mean, "std": std})
    pixels = torch.linspace(0, 1, 2 * channels * side * side).view(2, channels, side, side)
    images = (pixels - torch.tensor(mean).view(-1, 1, 1)) / torch.tensor(std).view(-1, 1, 1)
    SetStore(folder).save(RoundSet(2, ImageSet(images, torch.tensor([0, 2])), {Origin(2, 0): 2}))
    assert str(tmp_path / "png") in command("export", folder, "--format=png", "--out", tmp_path / "png")
    for image, path in zip(pixels, sorted(tmp_path.glob("png/*/*.png")), strict=True):
        assert np.abs(np.atleast_3d(Image.open(path)) - 255 * image.permute(1, 2, 0).numpy()).max() <= 0.501
    save_class_grid(pixels, torch.tensor([0, 2]), tmp_path / "grid.png")
    assert Image.open(tmp_path / "grid.png").height == max(side, 64) + 4
    assert command("report", folder) == f"Wrote {folder / 'report.html'}\n"


def test_a_failed_picture_or_report_does_not_lose_the_run(tmp_path, monkeypatch):
    def fail(*arguments, **options):
        raise ValueError("no encoder")

    monkeypatch.setattr(selection, "save_class_grid", fail)
    monkeypatch.setattr(galleries, "contact_sheet", fail)
    result = toy.distill(tmp_path, space="p")
    assert torch.equal(fedglad.load_synthetic(tmp_path).images, result.images)
    log = (tmp_path / "metrics.jsonl").read_text()
    assert all(f"{name}: no encoder" in log for name in ("images_best.png", "report.html"))
