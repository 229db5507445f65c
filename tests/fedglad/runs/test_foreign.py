"""Sets that other programs wrote."""

import json
from argparse import Namespace

import numpy as np
import pytest
import scipy.linalg
import torch

from fedglad.core.errors import InputError
from fedglad.evaluation.whitening import Whitening
from fedglad.runs.reading import read_synthetic
from tests.fedglad.data.making import class_files, flat, load, noise, write
from tests.fedglad.finished import command

IMAGES, LABELS = torch.randn(4, 1, 32, 32, generator=torch.Generator().manual_seed(0)), torch.arange(4) % 2
CPU = torch.device("cpu")
RESULTS = {"data": [[IMAGES, LABELS], [-IMAGES, LABELS]], "accs_all_exps": {"ConvNet": [np.float64(0.5)]}}


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize(
    "content",
    [
        RESULTS,
        [IMAGES, LABELS],
        {
            "image_syn": IMAGES.clone().requires_grad_(),
            "label_syn": LABELS,
            "args": Namespace(ipc=np.arange(2)),
        },
    ],
)
def test_result_files(tmp_path, content, zipped):
    torch.save(content, tmp_path / "res.pt", _use_new_zipfile_serialization=zipped)
    stored = read_synthetic(tmp_path / "res.pt").images
    assert stored.images.equal(IMAGES)
    assert stored.labels.equal(LABELS)


def test_a_round_chooses_among_a_files_sets(tmp_path):
    torch.save(RESULTS, tmp_path / "res.pt")
    assert read_synthetic(tmp_path / "res.pt", 2).images.images.equal(-IMAGES)
    with pytest.raises(InputError, match="from 1 to 2"):
        read_synthetic(tmp_path / "res.pt", 3)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("images_500.pt", IMAGES, "Put labels_500.pt beside it"),
        ("net.pt", torch.nn.ReLU(), "holds an object, torch.nn"),
        ("weights.pt", {"bias": LABELS}, "no synthetic set"),
    ],
)
def test_an_intact_file_is_not_called_damaged(tmp_path, name, content, message):
    torch.save(content, tmp_path / name)
    with pytest.raises(InputError, match=message):
        read_synthetic(tmp_path / name)


@pytest.mark.parametrize(
    ("folders", "labels"), [(("Dog", "emu"), [1, 2]), (("new000", "new002"), [0, 2]), (("ant", "dog"), None)]
)
def test_class_folders_match_by_name_or_by_number(tmp_path, folders, labels):
    dataset, _ = load(write(tmp_path / "real", class_files(classes=("cat", "dog", "emu"))))
    stored = read_synthetic(write(tmp_path / "set", {f"{name}/0.png": flat(51) for name in folders}))
    if labels is None:
        with pytest.raises(InputError, match="Name the folders after the classes"):
            stored.for_dataset(dataset, CPU)
        return
    images = stored.for_dataset(dataset, CPU)
    assert images.labels.tolist() == labels
    assert images.images.unique().item() == pytest.approx((0.2 - 0.5) / 0.5)


def test_whitening_is_the_inverse_root_of_the_regularised_covariance():
    images = noise(50, 1, 4, 4).cumsum(axis=3, dtype=np.int64) // 4
    rows = images.reshape(50, -1) / 255
    root = scipy.linalg.sqrtm(np.cov(rows.T) + 0.1 * np.eye(16))
    whitening, pixels = Whitening(torch.tensor(images).byte(), CPU), torch.tensor(images) / 255
    whitened = whitening.apply(pixels)
    assert np.allclose(whitened.flatten(1), (rows - rows.mean(axis=0)) @ np.linalg.inv(root), atol=1e-4)
    assert torch.allclose(whitening.undo(whitened), pixels, atol=1e-5)


def test_a_whitened_set_is_judged_on_whitened_data_or_the_flag_is_named(tmp_path, monkeypatch):
    np.savez(tmp_path / "real.npz", images=noise(20, 32, 32), labels=np.arange(20) % 2)
    torch.save(IMAGES, tmp_path / "images_best.pt")
    torch.save(LABELS, tmp_path / "labels_best.pt")
    seen, apply = [], Whitening.apply
    monkeypatch.setattr(Whitening, "apply", lambda self, x: seen.append(len(x)) or apply(self, x))

    def evaluate(name, *flags):
        seen.clear()
        brief = "--eval-mode=S", "--width=8", "--epoch-eval-train=1", "--jobs=1", "--out", tmp_path / "e.json"
        printed = command("evaluate", tmp_path / name, "--data-path", tmp_path / "real.npz", *brief, *flags)
        whitened = json.loads((tmp_path / "e.json").read_text())["synthetic_set"]["whitened"]
        return whitened, bool(seen), "add --zca" in printed

    assert evaluate("images_best.pt") == (None, False, True)
    assert evaluate("images_best.pt", "--zca") == (True, True, False)
    torch.save(IMAGES.sigmoid() * 1.1, tmp_path / "images_zca_best.pt")
    assert evaluate("images_best.pt") == (True, True, False)
    assert evaluate("images_zca_best.pt") == (False, False, False)
