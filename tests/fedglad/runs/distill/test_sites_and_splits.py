"""Runs on data that came divided, and on splits that an earlier release made."""

import json

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

import fedglad
from fedglad.runs.evaluate import save_results
from tests.fedglad.data.making import noise, write
from tests.fedglad.finished import evaluate_set

BRIEF = {"preset": "tiny", "rounds": 1, "width": 8, "jobs": 1}


def site(name, channels, seed):
    shape = (32, 32, 3) if channels == 3 else (32, 32)
    sizes = {"train": 12, "test": 2}
    names = [
        f"{name}/{split}/{label}/{n}.png" for split in sizes for label in "ab" for n in range(sizes[split])
    ]
    return dict(zip(names, noise(len(names), *shape, seed=seed), strict=True))


def test_a_grey_site_tests_a_colour_run(tmp_path):
    data = write(tmp_path / "data", site("photo", 3, 0) | site("sketch", 1, 1))
    run = fedglad.distill(
        client_dirs=sorted(data.iterdir()), out=tmp_path / "run", epoch_eval_train=1, **BRIEF
    ).folder
    alone = evaluate_set(run, {"data_path": data / "sketch/test"}, test_only=True)
    whole = evaluate_set(run, {"data_path": data / "sketch"})
    assert alone["data"]["test_images"] == whole["data"]["test_images"] == 4


def test_clients_from_python(tmp_path):
    images, labels = torch.tensor(noise(3, 8, 32, 32)), torch.arange(8) % 2
    a, b, c = (TensorDataset(own, labels) for own in images)
    result = fedglad.distill(clients=[a, b], dataset=c, method="fedavg", out=tmp_path / "run", **BRIEF)
    clients = json.loads((result.folder / "partition.json").read_text())["clients"]
    assert clients == [list(range(8)), list(range(8, 16))]
    with pytest.raises(fedglad.InputError, match="clients="):
        fedglad.distill(dataset=[a, b, c], out=tmp_path / "other", **BRIEF)


def test_a_run_from_before_copies_were_kept_together_resumes_on_its_own_split(tmp_path):
    images, labels = noise(20, 32, 32).repeat(3, axis=0), np.arange(20).repeat(3) % 2
    np.savez(tmp_path / "a.npz", images=images, labels=labels)
    settings = BRIEF | {"data_path": tmp_path / "a.npz", "nworkers": 1, "method": "fedavg"}
    config = fedglad.distill(duplicates="anywhere", out=tmp_path / "run", **settings).folder / "config.toml"
    config.write_text(config.read_text().replace('duplicates = "anywhere"\n', ""))
    assert fedglad.distill(out=tmp_path / "run", resume=True, rounds=2).summary["rounds"] == 2


def test_scores_on_images_set_aside_from_private_data_are_not_saved_for_sharing(tmp_path):
    results = {
        "privacy": {"epsilon": 1},
        "data": {"set_aside": True, "test_images": 7},
        "synthetic_set": {"round": 2},
        "evaluation": {"net": {"synthetic": {"recall": [0.25]}}},
    }
    (tmp_path / "sets").mkdir()
    shared, whole = save_results(results, tmp_path / "set.npz", tmp_path / "sets/e.json")
    assert not any(word in shared.read_text() for word in ("recall", "7", "round"))
    assert json.loads(whole.read_text()) == results
