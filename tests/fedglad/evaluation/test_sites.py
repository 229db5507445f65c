"""Scores on each site's own test data."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import fedglad
from fedglad.config.data import DataSettings
from fedglad.core.errors import InputError
from fedglad.data.loading import load_dataset
from fedglad.data.sites import site_names
from fedglad.evaluation.sites import MAX_ROWS, site_lines, worst_sites
from fedglad.runs.folder import RunFolder
from fedglad.runs.report.comparison import figures
from fedglad.sweeps.rows import Row, Spread
from fedglad.sweeps.tables import reading_tables
from tests.fedglad import toy
from tests.fedglad.finished import MODEL, command

NAMES = ["north", "south", "west"]
OPTIONS = {"nworkers": None, "beta": None, "space": "p", "eval_mode": "S"}


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    """Each has a third of the images. West's test labels are wrong, and south has one image of class 2."""
    (x, y), _, (x_test, y_test) = toy.arrays()
    folder = tmp_path_factory.mktemp("sites")
    for k, name in enumerate(NAMES):
        tested = torch.arange(k, 44 if name == "south" else 60, 3)
        splits = {"x_train": x[k::3, 0], "y_train": y[k::3], "x_test": x_test[tested, 0]}
        np.savez(folder / f"{name}.npz", **splits, y_test=(y_test[tested] + (name == "west")) % 3)
    return [folder / f"{name}.npz" for name in NAMES]


@pytest.fixture(scope="module")
def run(paths, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    options = toy.options(**OPTIONS, held_out="west", coresets="first", epoch_eval_train=12, local_epochs=5)
    flags = [f"--{name}={value}" for name, value in toy.applying(options).items() if value is not None]
    said = command("distill", *flags, "--client-dirs", *paths, "--out", out)
    return out, json.loads((out / "summary.json").read_text()), said


def test_the_sites_scores_add_up_to_the_pooled_ones(run):
    summary, sizes = run[1], {"north": 20, "south": 15, "west": 20}
    pooled = {name: summary["evaluation"][MODEL][name]["mean"] for name in ("synthetic", "herding")}
    for column, expected in (pooled | {"global": summary["global_accuracy"]}).items():
        hits = sum(site[column]["accuracy"] * sizes[name] for name, site in summary["sites"].items())
        assert hits / 55 == pytest.approx(expected)
    assert [site["held_out"] for site in summary["sites"].values()] == [False, False, True]
    assert summary["worst_site"]["synthetic"]["accuracy"]["site"] == "west"
    assert (
        summary["sites"]["north"]["alone"]["accuracy"]
        > 0.7
        > 0.3
        > summary["sites"]["west"]["alone"]["accuracy"]
    )


def test_the_console_the_report_and_sweeps_name_them(run):
    out, summary, said = run
    for text in (said, (out / "report.html").read_text()):
        assert "west (held out)" in text and "is least accurate on west" in text and "Client 0" not in text
    row = Row(
        {"ipc": 2}, 1, 1, {name: Spread.of([value]) for name, value in figures(summary).items()}, {}, summary
    )
    alone = [site["alone"]["accuracy"] for site in summary["sites"].values()]
    table = reading_tables([row])[-1]
    assert table.headings[2:6] == [*NAMES, "Worst site"]
    assert table.rows[1][1:6] == ["Alone", *(f"{100 * score:.1f}" for score in (*alone, min(alone)))]


def test_evaluate_repeats_the_sets_scores(run, tmp_path):
    command("evaluate", run[0], "--coresets", "none", "--out", tmp_path / "again.json")
    for name, site in json.loads((tmp_path / "again.json").read_text())["sites"].items():
        assert site["random_real"] == run[1]["sites"][name]["random_real"]


def test_a_held_out_site_leaves_training_as_if_it_were_absent(paths):
    held, absent = (
        load_dataset(DataSettings(client_dirs=given, held_out=name))
        for given, name in ((paths, "north"), (paths[1:], None))
    )
    assert torch.equal(held.train.images, absent.train.images)
    assert np.array_equal(held.client_indices, absent.client_indices)
    assert torch.equal(held.sites[0].held_out.images, toy.arrays()[0][0][::3])
    assert torch.equal(held.test.images[held.sites[0].test], toy.arrays()[2][0][::3])


def test_a_held_out_site_with_no_test_split_is_all_test_data(paths, tmp_path):
    images, labels = toy.arrays()[1]
    np.savez(tmp_path / "east.npz", images=images[:, 0], labels=labels)
    dataset = load_dataset(DataSettings(client_dirs=[*paths, tmp_path / "east.npz"], held_out="east"))
    assert len(dataset.train) == 120 and torch.equal(dataset.test.images[dataset.sites[3].test], images)


def test_a_wrong_site_is_refused(paths):
    with pytest.raises(InputError, match="Did you mean north"):
        load_dataset(DataSettings(client_dirs=paths, held_out="nort"))
    with pytest.raises(InputError, match="needs data from several sites"):
        load_dataset(DataSettings(client_dirs=paths[:1], held_out="north"))


def test_a_private_run_keeps_the_scores_outside_its_folder(tmp_path):
    clients = {name: tuple((x[k::3], y[k::3]) for x, y in toy.arrays()[::2]) for k, name in enumerate(NAMES)}
    options = toy.options(**OPTIONS, method="fedavg", epsilon=50, lot_size=20, ipc=None)
    result = fedglad.distill(clients=clients, out=tmp_path / "run", **toy.applying(options))
    assert result.summary["sites"] == {name: {"held_out": False} for name in NAMES}
    assert not result.summary["worst_site"]
    assert "alone" in RunFolder(result.folder).read_full_summary()["sites"]["north"]


def test_names_are_as_short_as_tells_sites_apart():
    assert site_names([Path("/x/a"), Path("/x/b.1")]) == ["a", "b.1"]
    assert site_names([Path("/x/a/data"), Path("/x/b/data")]) == ["a/data", "b/data"]


def test_of_many_sites_the_worst_are_shown():
    scores = [
        {"model": "Net", "accuracy": 1 - k / 100, "balanced_accuracy": k / 100} for k in range(MAX_ROWS + 1)
    ]
    sites = {f"site{k}": {"held_out": False, "global": score} for k, score in enumerate(scores)}
    plain = [line.split()[0] for line in site_lines(sites)[3 : 4 + MAX_ROWS]]
    assert plain == [*list(sites)[1:], "Worst"]
    assert worst_sites(sites)["global"]["balanced_accuracy"] == {"score": 0, "site": "site0"}
