import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

from fedglad.errors import InputError
from fedglad.runs.export import export_run
from fedglad.runs.grids import save_class_grid
from tests.fedglad import toy

READERS = {
    "npz": lambda path: {name: torch.from_numpy(array) for name, array in np.load(path).items()},
    "pt": lambda path: torch.load(path, weights_only=True),
    "safetensors": safetensors.torch.load_file,
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return toy.distill(tmp_path_factory.mktemp("run"), space="p")


@pytest.mark.parametrize("name", READERS)
def test_an_export_holds_the_runs_set_as_its_manifest_says(name, run, tmp_path):
    path, beside = export_run(run.folder, name, tmp_path / "new" / f"set.{name}")
    manifest, content = json.loads(beside.read_text()), READERS[name](path)
    images, labels = content[manifest["images"]["key"]], content[manifest["labels"]["key"]]
    torch.testing.assert_close((images, labels), (run.images, run.labels), atol=0, rtol=0)
    assert (images.dtype, labels.dtype) == (torch.float32, torch.int64)
    assert list(images.shape) == manifest["images"]["shape"]
    assert 0 <= images.min() < images.max() <= 1
    assert images[:, :, 0].mean() < 0.1  # the border is black
    mean, std = (torch.tensor(manifest["normalisation"][key]).view(-1, 1, 1) for key in ("mean", "std"))
    torch.testing.assert_close((images - mean) / std, torch.load(run.folder / "images_best.pt"))


def test_pngs_match_within_a_level_and_class_names_stay_text(run, tmp_path):
    shutil.copytree(run.folder, tmp_path / "run")
    summary = run.summary | {"data": run.summary["data"] | {"classes": ["../up", "a/b", "a:b"]}}
    (tmp_path / "run/summary.json").write_text(json.dumps(summary))
    out, _ = export_run(tmp_path / "run", "png", tmp_path / "png")
    assert sorted(path.name for path in out.iterdir()) == ["0__up", "1_a_b", "2_a_b", "manifest.json"]
    for row, (image, label) in enumerate(zip(run.images, run.labels, strict=True)):
        (path,) = out.glob(f"{label}_*/{row:06d}.png")
        assert np.abs(np.asarray(Image.open(path)) - 255 * image[0].numpy()).max() <= 0.501


def test_tiles_and_soft_labels_are_carried(tmp_path):
    result = toy.distill(tmp_path, space="p", tiles=4, soft_labels=True)
    path, beside = export_run(result.folder)
    assert json.loads(beside.read_text())["tiles"] == 4
    torch.testing.assert_close(READERS["npz"](path)["soft_labels"].sum(2), torch.ones(12, 4))


def test_formats_share_a_manifest_but_nothing_else_is_overwritten(run, tmp_path):
    export_run(run.folder, None, tmp_path / "set.npz")
    _, beside = export_run(run.folder, None, tmp_path / "set.pt")
    assert json.loads(beside.read_text())["files"] == {"set.npz": "npz", "set.pt": "pt"}
    other = toy.distill(tmp_path / "other", space="p", seed=1).folder
    for folder, out in (
        (other, tmp_path / "set.pt"),
        (other, other / "summary.npz"),
        (other, other / "images_best.pt"),
    ):
        with pytest.raises(InputError, match="Choose another --out"):
            export_run(folder, None, out)


@pytest.mark.parametrize(
    ("damaged", "content", "message"),
    [
        ("summary.json", None, "did not finish"),
        ("summary.json", "{", "damaged"),
        ("summary.json", '{"format": 2}', "Upgrade"),
        ("summary.json", '{"format": 1}', "do not fit together"),
        ("images_best.pt", "text", "images_best.pt is missing or damaged"),
    ],
)
def test_a_damaged_run_is_explained(damaged, content, message, run, tmp_path):
    path = shutil.copytree(run.folder, tmp_path / "run") / damaged
    path.unlink() if content is None else path.write_text(content)
    with pytest.raises(InputError, match=message):
        export_run(path.parent)


def test_a_grid_has_a_row_for_each_class(tmp_path):
    images = torch.tensor([0.0, 0.2, 0.4]).view(3, 1, 1, 1).expand(3, 1, 32, 32)
    save_class_grid(images, torch.tensor([5, 1, 5]), tmp_path / "grid.png")
    assert np.asarray(Image.open(tmp_path / "grid.png"))[33::66, 33::66].tolist() == [[51, 255], [0, 102]]
