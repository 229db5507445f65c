"""Sites that send files."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

import fedglad
from fedglad.core.errors import InputError
from fedglad.core.records import Record
from fedglad.models.backbones import load_backbone
from fedglad.privacy.journal import Journal
from fedglad.privacy.ledger import Ledger
from fedglad.silos.contribution import Contribution
from tests.fedglad import toy
from tests.fedglad.finished import command
from tests.fedglad.pretrained import tiny_backbone
from tests.fedglad.silos import sites

BRIEF = {"space": "p", "ipc": 1, "iterations": 1}
FLAGS = [f"--{name}={value}" for name, value in BRIEF.items()]
PRIVATE = {"epsilon": 900, "classes": ["0", "1", "2"]}


@pytest.fixture(autouse=True)
def local(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return sites.write_data(tmp_path)


def contribute(site, out=None, **options):
    given = {"data_path": f"{site}.npz", "state": f"{site}-state", "privacy": "epsilon" in options} | options
    return fedglad.contribute(out=f"{out or site}.safetensors", **given).folder


def altered(path, out, **header):
    file = Contribution.read(path)
    replace(file, path=path.with_stem(out), header=file.header.model_copy(update=header)).write()
    return path.with_stem(out)


def test_files_give_the_model_and_set_of_a_local_run(local, tmp_path):
    options = BRIEF | {"backbone": tiny_backbone(tmp_path / "tiny"), "coresets": "none"}
    files = [contribute(site, backbone=options["backbone"]) for site in ("south", "north")]
    assert Contribution.read(files[0]).header.classes == ["1", "2"]
    together = fedglad.distill(out="local", **local, **options)
    apart = fedglad.distill(out="apart", contributions=files, data_path="test.npz", **options)
    assert apart.summary["global_accuracy"] == together.summary["global_accuracy"] > 0.5
    torch.testing.assert_close(apart.model.state_dict(), together.model.state_dict(), rtol=1e-2, atol=1e-2)
    torch.testing.assert_close(apart.images, together.images, rtol=0, atol=0.02)
    assert (list(apart.summary["sites"]), apart.summary["privacy"]) == (["north", "south"], None)
    assert fedglad.evaluate(apart).summary["evaluation"]["./tiny"]["synthetic"]["mean"] > 0.3
    with pytest.raises(InputError, match="keep their data"):
        fedglad.audit(apart)


def test_the_plain_commands_need_no_test_data(tmp_path):
    for site in ("north", "south"):
        own = "--data-path", f"{site}.npz", "--state", "state", "--out", f"{site}/site.safetensors"
        assert f"for the site {site}" in command("contribute", "--no-privacy", *own)
    files = "--contributions", "north/site.safetensors", "south/site.safetensors"
    assert "res = 32" in command("distill", *files, "--dry-run", *FLAGS)
    assert "nothing is scored" in command("distill", *files, "--out", "run", *FLAGS)
    command("export", "run", "--out", "set.npz")
    assert fedglad.load_synthetic("set.npz").images.shape == (3, 1, 32, 32)
    assert "data:image/" in fedglad.report("run").read_text("utf-8")
    images, labels = toy.arrays()[2]
    assert (fedglad.load_model("run")(images / 255).argmax(1) == labels).float().mean() > 0.8
    assert "finished already" in command("distill", "--out", "run", "--resume")
    contribute("test", "south/site", name="south")
    assert "contributions changed" in command("distill", "--out", "run", "--resume", status=2)


def test_classes_align_by_name_and_small_ones_are_withheld():
    (images, labels), _, _ = toy.arrays()
    said, common = [], {"privacy": False, "state": "state"}
    first = fedglad.contribute(
        dataset=(images[:83], labels[:83]),
        classes=["Trouser", "pull", "shoe"],
        out="a.safetensors",
        listener=said.append,
        **common,
    )
    second = fedglad.contribute(
        dataset=(images[labels != 1], labels[labels != 1] // 2),
        classes=["trouser", "boot"],
        out="b.safetensors",
        **common,
    )
    assert "withholds 'shoe'" in str(said)
    assert not Contribution.read(first.folder).sums["0/sums"][first.classes.index("shoe")].any()
    run = fedglad.distill(contributions=[first, second], out="run", listener=(said := []).append, **BRIEF)
    assert "from all clients over all rounds" in str(said)
    assert "site a withholds 'shoe'" in str(said) and "Only site b has 'boot'." in str(said)
    guesses = [run.classes[k] for k in run.model(images[[0, 40, 119]] / 255).argmax(1)]
    assert (guesses, len(run.classes)) == (["Trouser", "pull", "boot"], 4)


def test_the_image_size_follows_from_the_files():
    files = [contribute("north", res=64)]
    assert fedglad.distill(contributions=files, dry_run=True, **BRIEF).summary["settings"]["res"] == 64
    with pytest.raises(InputError, match="made with --res 64"):
        fedglad.distill(contributions=files, res=32)


def test_the_runs_epsilon_is_the_largest_sites():
    files = [contribute("north", **PRIVATE), contribute("south", **PRIVATE, spend=300)]
    run = fedglad.distill(contributions=files, data_path="test.npz", out="run", eval_mode="none", **BRIEF)
    north, south = (client["epsilon"] for client in run.summary["privacy"]["clients"])
    assert 297 < south <= 300 < north == run.summary["privacy"]["epsilon"] < 900
    assert north == Ledger(run.folder.with_name("north-state") / "ledger.json").epsilon(1e-5)
    assert run.images.shape == (3, 1, 32, 32)
    with pytest.raises(InputError, match=r"north.safetensors has ε = .* cannot improve"):
        fedglad.distill(contributions=files, epsilon=400)


def test_a_private_file_says_nothing_of_which_classes_or_colours_a_site_has():
    (images, _), _, _ = toy.arrays()
    np.savez(
        "other.npz",
        images=images[:3].expand(-1, 3, -1, -1) // torch.tensor([1, 2, 3])[:, None, None].byte(),
        labels=[0, 0, 0],
    )
    first, second = (Record.load(contribute(site, **PRIVATE, name="x")) for site in ("north", "other"))
    assert first.values | {"origin": None} == second.values | {"origin": None}
    assert [x.shape for x in first.parts["sums"].values()] == [x.shape for x in second.parts["sums"].values()]


def test_writing_again_costs_nothing_and_other_data_is_refused(tmp_path, monkeypatch):
    private, end, calls = {"epsilon": 3, "classes": ["2", "0", "1"]}, Journal.end, iter(range(99))
    contribute("north", **private, dry_run=True, listener=(said := []).append)
    assert "TOO NOISY" in str(said) and not (tmp_path / "north-state").exists()
    monkeypatch.setattr(Journal, "end", lambda *given: 1 / 0 if next(calls) == 3 else end(*given))
    with pytest.raises(ZeroDivisionError):
        contribute("north", **private)
    first = contribute("north", **private).read_bytes()
    ledger = json.loads((tmp_path / "north-state/ledger.json").read_text())
    assert 2.6 < Ledger(tmp_path / "north-state/ledger.json").epsilon(1e-5) < 3
    assert contribute("north", **private | {"classes": ["0", "1", "2"]}).read_bytes() == first
    refusals = {"leave ε = 0.* own --state": private, "be lifted": {}, "change": private | {"epsilon": 4}}
    for message, options in refusals.items():
        for dry_run in (True, False):
            with pytest.raises(InputError, match=message):
                contribute("south", **options, state="north-state", dry_run=dry_run)
    shutil.rmtree("north-state/runs")
    with pytest.raises(InputError, match="stored copy is gone"):
        contribute("north", **private)
    assert json.loads((tmp_path / "north-state/ledger.json").read_text()) == ledger


@pytest.mark.parametrize("options", [{}, PRIVATE | {"spend": 100}])
def test_a_sites_old_file_is_refused_beside_its_new_one_whatever_they_are_called(options, tmp_path):
    old = contribute("north", "may", **options)
    shutil.copy("south.npz", "north.npz")
    new = contribute("north", "june", **options)
    with pytest.raises(InputError, match=r"may.safetensors and .*june.safetensors are from the same site"):
        fedglad.distill(contributions=[old, new], dry_run=True)
    if options:
        assert 1.2 * options["spend"] < Ledger(tmp_path / "north-state/ledger.json").epsilon(1e-5) < 200


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"privacy": True}, "--epsilon E, .* or --no-privacy"),
        ({"epsilon": 3}, "Give --classes"),
        (PRIVATE | {"epsilon": 3, "spend": 3}, "admits one file of ε = 2"),
        ({"name": "a\nb"}, "cannot be called"),
        ({"out": "taken"}, "exists, and is not"),
    ],
)
def test_a_wrong_contribution_spends_and_writes_nothing(options, message, tmp_path):
    (tmp_path / "taken.safetensors").write_text("mine")
    with pytest.raises(InputError, match=message):
        contribute("north", **options)
    assert not (tmp_path / "north-state").exists()


def test_mismatched_damaged_and_repeated_files_are_refused_by_name(tmp_path):
    tiny, other = (tiny_backbone(tmp_path / f"{seed}/tiny", seed=seed) for seed in (0, 1))
    north, south = (contribute(site, backbone=tiny) for site in ("north", "south"))
    (tmp_path / "cut.safetensors").write_bytes(south.read_bytes()[:-9])
    (tmp_path / "flipped.safetensors").write_bytes(south.read_bytes()[:-9] + b"123456789")
    file = Contribution.read(south)
    replace(file, path=tmp_path / "nan.safetensors", sums={k: x / 0 for k, x in file.sums.items()}).write()
    contribute("south", "weights", backbone=other)
    contribute("south", "private", backbone=tiny, res=32, state="private", **PRIVATE)
    altered(south, "larger", side=64)
    altered(south, "fewer", classes=["1"])
    altered(south, "same-site", site="North")
    altered(north, "copy", site="east", origin="other")
    claim = Contribution.read(tmp_path / "private.safetensors").header.privacy.model_copy(
        update={"epsilon": 1}
    )
    altered(south, "boastful", privacy=claim)
    for name, message in {
        **dict.fromkeys(("cut", "flipped", "nan", "fewer", "boastful"), "is damaged"),
        "weights": "was made with the backbone ./tiny",
        "private": "was made with --epsilon, and .* with --no-privacy",
        "larger": "was made with --res 64",
        "same-site": "are from the same site",
        "north": "are from the same site",
        "copy": "and .* hold the same sums",
    }.items():
        with pytest.raises(InputError, match=f"{name}.safetensors {message}"):
            fedglad.distill(contributions=[north, f"{name}.safetensors"], backbone=tiny, out="run")
    with pytest.raises(InputError, match="Name the same with --backbone"):
        fedglad.distill(contributions=[north, south], backbone=other, out="run")
    assert not (tmp_path / "run").exists()


def test_a_file_names_a_cached_backbone_but_no_folder_or_stranger(tmp_path, monkeypatch):
    tiny = tiny_backbone(tmp_path / "models/tiny")
    north, asked = contribute("north", backbone=tiny), []
    (own,) = Contribution.read(north).header.backbones
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *given: asked.append(given))
    monkeypatch.setattr(
        "huggingface_hub.try_to_load_from_cache",
        lambda name, file: f"{tiny}/{file}" if name == "lab/known" else None,
    )

    def dry_run(label):
        file = altered(north, "named", backbones=[own.model_copy(update={"label": label})])
        return fedglad.distill(contributions=[file], dry_run=True, **BRIEF).summary["settings"]

    for label in (own.label, tiny, "models/tiny", "stranger/model"):
        with pytest.raises(InputError, match="not loaded on a file's word"):
            dry_run(label)
    assert (dry_run("lab/known")["backbone"], asked) == (["lab/known"], [])
    assert load_backbone("lab/known").digest == own.digest
