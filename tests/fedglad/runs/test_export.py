import json
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from torch.testing import assert_close
from torch.utils.data import DataLoader

import fedglad
import stylegan_xl
from fedglad.core.errors import InputError
from tests.fedglad import manual, toy
from tests.fedglad.finished import CLASSES, MODEL, command, copy

A_LEVEL = 1.01 / 255
"""Clients send their images as bytes."""
READERS = {
    "npz": lambda path: {name: torch.from_numpy(array) for name, array in np.load(path).items()},
    "pt": lambda path: torch.load(path, weights_only=True),
    "safetensors": safetensors.torch.load_file,
}
WITH_FEDGLAD, RENDERING = manual.blocks("evaluation.md", "python")
WITHOUT_FEDGLAD = manual.example("train_on_export.py")


@pytest.fixture
def run(made):
    return made("plain")


@pytest.mark.parametrize("name", READERS)
def test_an_export_holds_the_runs_set_as_its_manifest_says(name, run, tmp_path):
    path, beside = fedglad.export(run.folder, tmp_path / "new" / f"set.{name}", format=name)
    manifest, content = json.loads(beside.read_text()), READERS[name](path)
    images, labels = content[manifest["images"]["key"]], content[manifest["labels"]["key"]]
    assert_close((images, labels), (run.images, run.labels), atol=0, rtol=0)
    assert (images.dtype, labels.dtype) == (torch.float32, torch.int64)
    assert (manifest["images"]["shape"], manifest["images"]["range"]) == (list(images.shape), [0, 1])
    assert manifest["images"]["layout"].endswith("NCHW")
    assert images[:, :, 0].mean() < 0.1  # the border is black
    mean, std = (torch.tensor(manifest["normalisation"][key]).view(-1, 1, 1) for key in ("mean", "std"))
    assert_close((images - mean) / std, torch.load(run.folder / "images_best.pt"))
    assert (manifest["classes"], manifest["privacy"]) == (CLASSES, None)
    assert manifest["recipe"][MODEL] == run.summary["evaluation"][MODEL]["recipe"]
    assert str(run.folder.parent) not in beside.read_text()


def test_a_script_that_knows_only_the_manifest_trains_a_network(run, made_from, tmp_path):
    fedglad.export(run.folder, tmp_path / "synthetic.npz")
    scoring = f"""
real = np.load({str(made_from)!r})
guesses = network((torch.from_numpy(real["x_test"]) / 255 - mean) / std).argmax(1)
print((guesses.numpy() == real["y_test"]).mean())
"""
    barred = "import sys; sys.modules.update(fedglad=None, stylegan_xl=None)\n"
    script = barred + "import torch; torch.manual_seed(0)\n" + WITHOUT_FEDGLAD + scoring
    assert float(subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)) > 0.85


def test_normalised_values_are_those_that_the_networks_saw(run, tmp_path):
    path, beside = fedglad.export(run.folder, tmp_path / "set.pt", normalised=True)
    assert torch.equal(torch.load(path)["images"], torch.load(run.folder / "images_best.pt"))
    assert json.loads(beside.read_text())["images"]["range"] == [-1, 1]
    assert torch.equal(fedglad.load_synthetic(path).images, run.images)


def test_pngs_match_within_a_level_and_class_names_stay_text(run, tmp_path):
    out, _ = fedglad.export(run.folder, tmp_path / "png", format="png")
    names = sorted(path.name for path in out.iterdir())
    assert names == ["0__b_trouser_b_", "1__pull_7_7_over", "2__運動靴", "manifest.json"]
    for row, (image, label) in enumerate(zip(run.images, run.labels, strict=True)):
        (path,) = out.glob(f"{label}_*/{row:06d}.png")
        assert np.abs(np.asarray(Image.open(path)) - 255 * image[0].numpy()).max() <= 0.501


def test_any_round_and_each_clients_part_of_it(run, tmp_path):
    printed = command("export", run.folder, "--round=1", "--normalised", "--out", tmp_path)
    whole = READERS["npz"](tmp_path / "export_round1_normalised.npz")["images"]
    assert "export_round1_normalised.json" in printed
    assert torch.equal(whole, torch.load(run.folder / "images_00001.pt"))
    parts = [fedglad.load_synthetic(run.folder, round=1, client=k, normalised=True) for k in (0, 1)]
    assert torch.equal(torch.cat([part.images for part in parts]), whole)
    assert [len(part) for part in parts] == [6, 6]
    assert parts[1].manifest["evaluation"] == {}  # the run's scores are of another set


@pytest.mark.parametrize("choice", [{}, {"round": 1, "client": 1}])
def test_latents_render_back_as_the_manual_says(choice, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path, *_ = fedglad.export(run.folder, tmp_path / "synthetic.npz", latents=True, **choice)
    exec(RENDERING, names := {})
    assert_close(names["pixels"], READERS["npz"](path)["images"], atol=A_LEVEL / 2, rtol=0)


@pytest.mark.parametrize("options", [{"layer": -1}, {"learn_g_after": True, "lr_g": 0.01}])
def test_latents_of_w_alone_and_of_a_learned_generator(options, tmp_path):
    result = toy.distill(tmp_path, ipc=1, **options)
    _, _, latents, generator = fedglad.export(tmp_path, latents=True)
    found, G = safetensors.torch.load_file(latents), stylegan_xl.load(generator)
    layer = json.loads((tmp_path / "export.json").read_text())["latents"]["layer"]
    output = G.synthesis(found["w"]) if layer == -1 else G.from_f(found["w"], found["f"], layer)
    assert_close(((output + 1) / 2).clamp(0, 1), result.images, atol=A_LEVEL / 2, rtol=0)


def test_latents_are_refused_if_they_would_not_render_back(run, made, tmp_path):
    folder = copy(run, tmp_path / "run")
    other = stylegan_xl.create("compact", seed=1, img_channels=1, classes=3)
    stylegan_xl.save(other, folder / "sets/generator.safetensors")
    for source, message in ((folder, "do not render its images"), (made("soft").folder, "has no latents")):
        with pytest.raises(InputError, match=message):
            fedglad.export(source, tmp_path / "set.npz", latents=True)
    assert not list(tmp_path.glob("set*"))


@pytest.mark.parametrize("name", ["npz", "png"])
def test_tiles_and_soft_labels_reach_the_dataset(name, made, tmp_path):
    run = made("soft")
    dataset = fedglad.load_synthetic(fedglad.export(run.folder, tmp_path / "set", format=name)[0])
    images, targets = next(iter(DataLoader(dataset, batch_size=100)))
    assert (images.shape, dataset.classes) == ((48, 1, 32, 32), CLASSES)
    assert torch.equal(targets, torch.load(run.folder / "soft_labels_best.pt").flatten(0, 1))
    top_right = torch.nn.functional.interpolate(run.images[1:2, :, :16, 16:], size=32, mode="bilinear")
    assert_close(images[5:6], top_right, atol=0.51 / 255, rtol=0)


def test_the_manuals_dataset_example(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fedglad.export(run.folder, tmp_path / "synthetic.npz")
    exec(WITH_FEDGLAD, names := {})
    assert sorted(names["labels"].tolist()) == sorted(run.labels.tolist())


def test_a_private_export_carries_its_guarantee_and_nothing_beyond_it(made, tmp_path):
    _, beside = fedglad.export(made("private").folder, tmp_path / "set.npz")
    privacy = json.loads(beside.read_text())["privacy"]
    assert 0 < privacy["epsilon"] <= 200
    assert (privacy["delta"], len(privacy["clients"])) == (1e-5, 2)
    assert "random_real" not in beside.read_text()


def test_formats_share_a_manifest_but_nothing_else_is_overwritten(run, made, tmp_path):
    fedglad.export(run.folder, tmp_path / "set.npz")
    _, beside = fedglad.export(run.folder, tmp_path / "set.pt")
    assert json.loads(beside.read_text())["files"] == {"set.npz": "npz", "set.pt": "pt"}
    other = copy(made("soft"), tmp_path / "other")
    for out in (tmp_path / "set.pt", other / "summary.npz", other / "images_best.pt"):
        with pytest.raises(InputError, match="Choose another --out"):
            fedglad.export(other, out)
    with pytest.raises(InputError, match="not an empty folder"):
        fedglad.export(other, tmp_path, format="png")


def test_a_manifest_may_be_saved_again_but_not_swapped(run, made, tmp_path):
    path, beside = fedglad.export(run.folder, tmp_path / "set.npz")
    beside.write_text(beside.read_text(), encoding="utf-16", newline="\r\n")
    assert torch.equal(fedglad.load_synthetic(path).images, run.images)
    fedglad.export(made("soft").folder, tmp_path / "other.npz")[1].replace(beside)
    with pytest.raises(InputError, match="is not the set that"):
        fedglad.load_synthetic(path)


@pytest.mark.parametrize(
    ("damaged", "content", "message"),
    [
        ("summary.json", None, "did not finish"),
        ("summary.json", "{", "damaged"),
        ("summary.json", '{"format": 2}', "Upgrade"),
        ("summary.json", '{"format": 1}', "versions is missing"),
        ("images_00002.pt", "text", "images_00002.pt is missing or damaged"),
        ("sets/round_00002.safetensors", "text", "damaged"),
    ],
)
def test_a_damaged_run_is_explained(damaged, content, message, run, tmp_path):
    path = copy(run, tmp_path / "run") / damaged
    path.unlink() if content is None else path.write_text(content)
    with pytest.raises(InputError, match=message):
        fedglad.export(tmp_path / "run")


def test_latents_of_several_learned_generators_export_client_by_client(tmp_path):
    options = {"learn_g_after": True, "lr_g": 0.01, "keep_latents": True, "frac": 0.5, "layer": -1}
    result = toy.distill(tmp_path, rounds=3, ipc=1, **options)
    assert len(result.summary["synthetic_set"]["rounds"]) == 2
    with pytest.raises(InputError, match=r"images from 2 rounds\. Export one --client at a time"):
        fedglad.export(tmp_path, latents=True)
    for client in (0, 1):
        _, _, latents, generator = fedglad.export(tmp_path, client=client, latents=True)
        output = stylegan_xl.load(generator).synthesis(safetensors.torch.load_file(latents)["w"])
        images = fedglad.load_synthetic(tmp_path, client=client).images
        assert_close(((output + 1) / 2).clamp(0, 1), images, atol=1e-4, rtol=0)
