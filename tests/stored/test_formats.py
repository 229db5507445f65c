"""What any release has stored still opens. Computed values get room for another processor's rounding."""

import json
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

import fedglad
import stylegan_xl
from fedglad.config.defaults import CLIENT_FIT
from fedglad.config.distill import DistillSettings
from fedglad.config.files import read_config
from fedglad.config.migration import CONSTANT, RETIRED
from fedglad.core.records import Record
from fedglad.privacy.ledger import Ledger
from tests.fedglad.finished import command
from tests.stored import RELEASES, make

ONE_TEST_IMAGE = 0.051


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name, autouse=True)
def expected(request, tmp_path, monkeypatch):
    """Work in a copy of one release's samples."""
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "stored"))
    return read("expected.json")


def only(*versions):
    """For a format that other releases lack, or a migration that they do not need."""
    chosen = [folder for folder in RELEASES if folder.name in versions]
    return pytest.mark.parametrize("expected", chosen, ids=versions, indirect=True)


def read(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def unfinished(run):
    """The summary of a run, which is then as if it had stopped just before writing that."""
    summary = read(f"{run}/summary.json")
    Path(run, "summary.json").unlink()
    return summary


@pytest.mark.parametrize("name", ["generator.safetensors", "generator.pkl"])
def test_a_generator_draws_the_same_image(name, expected):
    assert make.sample(stylegan_xl.load(name)) == pytest.approx(expected["generator"], abs=1e-4)


@only("0.1.0")
@pytest.mark.parametrize("run", ["run", "private"])
def test_a_config_gives_the_same_settings_but_for_the_old_default_fit(run):
    stored = tomllib.loads(Path(run, "config.toml").read_text(encoding="utf-8"))
    stored["features"] = stored.pop("networks")
    stored = {name: "clusters" if value == "groups" else value for name, value in stored.items()}
    now = DistillSettings.resolve(DistillSettings.migrated(read_config(Path(run, "config.toml"))))
    changed = {name for name, value in stored.items() if now.flat().get(name) != value}
    refitted = {"objective", *CLIENT_FIT.values.keys() - {"budget"}} if run == "run" else set()
    assert changed == {
        "format",
        "data_path",
        *(RETIRED | CONSTANT) & stored.keys(),
        *refitted,
    }  # the path is now absolute
    assert now.objective == {"run": "ridge", "private": "clusters"}[run]


@only("0.2.0")
@pytest.mark.parametrize("run", ["run", "private"])
def test_a_config_gives_the_same_settings(run):
    stored = tomllib.loads(Path(run, "config.toml").read_text(encoding="utf-8"))
    now = DistillSettings.resolve(DistillSettings.migrated(read_config(Path(run, "config.toml")))).flat()
    assert {name for name, value in stored.items() if now.get(name) != value} == {"format", "data_path"}


@only("0.2.0")
def test_a_contribution_gives_the_same_head_and_is_written_again_for_nothing():
    command(*make.COMBINE.split(), "--out", "again")
    now, then = (fedglad.load_model(run, "backbone").state_dict() for run in ("again", "combined"))
    assert_close(now, then, rtol=1e-3, atol=1e-3)
    spent = Ledger(Path("contributor/ledger.json")).history()
    command("contribute", *make.SITE.split(), "--state", "contributor", "--out", "lost/site.safetensors")
    assert Ledger(Path("contributor/ledger.json")).history() == spent
    anywhere = Record(values={"origin": None})  # it follows the data's path
    again, first = (
        Record.load(Path(name)) | anywhere for name in ("lost/site.safetensors", "site.safetensors")
    )
    assert again.digest() == first.digest()


@only("0.1.0")
def test_the_old_defaults_condensed_size_becomes_the_sets():
    old = read_config(Path("run/config.toml")) | {"ipc": None, "budget": 800, "condense": 7}
    now = DistillSettings.resolve(DistillSettings.migrated(old))
    assert (now.objective, now.ipc, now.budget) == ("ridge", 7, None)


@pytest.mark.parametrize("run", ["run", "private"])
def test_a_run_is_finished_again_from_its_checkpoints(run, expected):
    then, images = unfinished(run), torch.load(f"{run}/images_best.pt")
    said = []
    result = fedglad.distill(out=run, resume=True, listener=said.append)
    assert "1 of 1 rounds are done" in str(said)
    assert torch.equal(torch.load(f"{run}/images_best.pt"), images)
    assert_close(result.images.mean((1, 2)), torch.tensor(expected["sets"][run]))
    assert result.summary["global_accuracy"] == pytest.approx(then["global_accuracy"], abs=ONE_TEST_IMAGE)
    assert result.summary["upload_bytes"] == then["upload_bytes"]
    assert result.summary.keys() >= then.keys()
    if run == "private":
        assert result.summary["privacy"]["epsilon"] == pytest.approx(then["privacy"]["epsilon"], rel=0.02)
        assert Ledger(Path("private/ledgers/client_00000.json")).history()["run"]["weights"].count > 0


def test_a_run_takes_another_round():
    then = read("run/summary.json")
    summary = fedglad.distill(out="run", resume=True, rounds=2, listener=(said := []).append).summary
    migrated = then["versions"]["fedglad"] == "0.1.0"
    assert ("Any further rounds use today's --objective ridge" in str(said)) == migrated
    assert summary["synthetic_images"] == 2
    assert summary["synthetic_set"]["fit"]["steps"][-1] == (288 if migrated else 2)
    assert (summary["rounds"], summary["left_out"]) == (2, [])
    assert summary["upload_bytes"] > then["upload_bytes"]
    assert summary["global_accuracy"] >= then["global_accuracy"] - 2 * ONE_TEST_IMAGE > 0.7


def test_a_run_is_evaluated_as_it_was():
    command("evaluate", "run", "--out", "again.json")
    ((label, then),) = read("run/summary.json")["evaluation"].items()
    now = read("again.json")["evaluation"][label]
    assert now["recipe"].items() >= then["recipe"].items()
    for name in ("synthetic", "random_real"):
        assert now[name]["mean"] == pytest.approx(then[name]["mean"], abs=2 * ONE_TEST_IMAGE)


def test_a_runs_latents_still_render_its_images(expected):
    command("export", "run", "--latents", "--out", "new.npz")
    latents = safetensors.torch.load_file("new.latents.safetensors")
    rendered = (stylegan_xl.load("new.generator.safetensors").synthesis(latents["w"]) + 1) / 2
    for images in (rendered.clamp(0, 1), fedglad.load_synthetic("new.npz").images):
        assert_close(images.mean((1, 2)), torch.tensor(expected["sets"]["run"]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["set.npz", "set.pt", "set.safetensors", "png"])
def test_an_export_holds_its_runs_images(name, expected):
    found = fedglad.load_synthetic(f"exports/{name}")
    assert (found.labels.tolist(), found.classes) == ([0, 1], ["trouser", "trainer"])
    within = 1 / 510 if name == "png" else 1e-6
    assert_close(found.images.mean((1, 2)), torch.tensor(expected["sets"]["run"][:2]), atol=within, rtol=0)


def test_runs_and_a_sweep_are_reported_and_its_grid_is_read():
    command("report", "run", "private", "sweep", "--out", "all.html")
    page = Path("all.html").read_text(encoding="utf-8")
    for summary in (*Path().glob("sweep/cells/*/summary.json"), "run/summary.json", "private/summary.json"):
        assert Path(summary).parent.name in page
        assert f"{100 * read(summary)['global_accuracy']:.1f}" in page
    again = ["sweep", "--config", "sweep/grid.toml", "--out", "sweep", "--dry-run"]
    assert "Cells: 1, of which finished: 1" in command(*again)
    assert "Cells: 2, of which finished: 1" in command(*again, "--seed", 0, 1)
    assert "Cells: 1, of which finished: 0" in command(*again, "--lr-net", 0.01)
    with np.load("data.npz") as stored:
        arrays = dict(stored)
    arrays["x_train"].flat[500] ^= 1
    np.savez("data.npz", **arrays)
    assert "Cells: 1, of which finished: 0" in command(*again)


def test_a_training_continues_from_its_middle_to_the_same_weights():
    unfinished("plain")
    max(Path("plain/checkpoints").iterdir()).unlink()
    weights = Path("plain/model.safetensors").rename("then.safetensors")
    assert "6 of 12 steps are done" in command("train", "--resume", "--out", "plain")
    now, then = map(safetensors.torch.load_file, ("plain/model.safetensors", weights))
    assert_close(now, then, rtol=0, atol=2e-3)


def test_a_private_training_is_finished_again_and_pays_nothing_twice():
    then, weights = unfinished("train"), Path("train/model.safetensors").rename("then.safetensors")
    command("train", "--resume", "--out", "train")
    now = read("train/summary.json")
    assert_close(*map(safetensors.torch.load_file, ("train/model.safetensors", weights)), rtol=0, atol=0)
    assert now["accuracy"] == pytest.approx(then["accuracy"], abs=ONE_TEST_IMAGE)
    assert now["privacy"]["mechanism"] == then["privacy"]["mechanism"]
    spent = [[block["epsilon"] for block in summary["privacy"]["blocks"]] for summary in (now, then)]
    assert spent[0] == pytest.approx(spent[1], rel=0.02)
    assert len(spent[0]) == 2


def test_a_gan_is_written_again_from_its_checkpoint(expected):
    unfinished("gan")
    then = stylegan_xl.load(Path("gan/generator.safetensors").rename("then.safetensors"))
    command("generator", "train", "--resume", "--out", "gan")
    now = stylegan_xl.load("gan/generator.safetensors")
    for generator in (then, now):
        assert make.sample(generator) == pytest.approx(expected["gan"], abs=1e-4)
    assert now.provenance == then.provenance
    assert [(data.name, data.images) for data in then.provenance.datasets] == [("data.npz", 48)]


def test_a_diffusion_model_draws_the_same_image(expected):
    assert make.diffuse() == pytest.approx(expected["ddpm"], abs=1e-3)


def test_a_silo_keeps_its_ceiling_its_spending_and_its_replies(expected, monkeypatch):
    request, (digest, spent) = Record.load(Path("silo-request.safetensors")), expected["silo"]
    upload, now = make.ask_silo(request)
    assert (upload.digest(), now) == (digest, pytest.approx(spent, rel=0.02))
    monkeypatch.setitem(make.SILO, "epsilon", None)
    with pytest.raises(fedglad.InputError, match="cannot be lifted"):
        make.ask_silo(request)


def test_a_file_written_by_hand_loses_only_what_is_retired():
    old = {"condense": 5, "budget": 800, "stretch": 0.2, "iterations": 7}
    assert DistillSettings.migrated(old) == {"ipc": 5, "iterations": 7}
