import gzip
import shutil

import numpy as np
import pytest
import torchvision
from scipy.io import savemat

from fedglad.commands.train import run_training
from fedglad.config.classify import PRESETS, ClassifySettings
from fedglad.core.errors import InputError
from fedglad.data.named import published
from tests.fedglad.data.making import class_names, idx, idx_files, load, noise, write


@pytest.fixture(autouse=True)
def fetched(monkeypatch):
    """The addresses of the files that would have been downloaded. Nothing is."""
    addresses = []
    monkeypatch.setattr(published, "download", lambda url, path, *_: path.is_file() or addresses.append(url))
    return addresses


def emnist_files(split, labels, folder=""):
    """Each image is an upright stroke, stored by columns."""
    images = np.zeros((len(labels), 28, 28), np.uint8)
    images[:, 5, :] = 255
    return {
        f"{folder}emnist-{split}-{role}-{kind}-ubyte.gz": gzip.compress(idx(array))
        for role in ("train", "test")
        for kind, array in (("images-idx3", images), ("labels-idx1", np.array(labels, np.uint8)))
    }


def write_svhn(folder, labels):
    images = noise(32, 32, 3, len(labels))
    for role in ("train", "test"):
        savemat(folder / f"{role}_32x32.mat", {"X": images, "y": np.array(labels, np.uint8)[:, None]})
    return images


@pytest.mark.parametrize("layout", ["", "gzip/", "EMNIST/raw/", "archive", "folder of the archive"])
def test_emnist_is_upright_and_its_letters_start_at_one(tmp_path, fetched, layout):
    inner = "gzip/" if "archive" in layout else layout
    files = emnist_files("letters", [1, 26, 2], inner) | emnist_files("digits", [0, 1], inner)
    path = write(
        tmp_path / "data",
        files | {f"MNIST/raw/{n}": x for n, x in idx_files(noise(2, 9, 9), noise(2)).items()},
    )
    if "archive" in layout:
        shutil.make_archive(tmp_path / "zipped" / "gzip", "zip", path, "gzip")
        path = tmp_path / "zipped" / ("gzip.zip" if layout == "archive" else "")
    dataset, _ = load(path, dataset="emnist-letters")
    assert (class_names(dataset, dataset.train), dataset.flip, fetched) == (["a", "z", "b"], False, [])
    assert dataset.train.images[0, 0].nonzero()[:, 1].tolist() == [7] * 28


def test_emnists_classes_keep_their_case(tmp_path):
    dataset, _ = load(write(tmp_path, emnist_files("balanced", range(47))), dataset="EMNIST")
    assert "".join(dataset.classes[9:12] + dataset.classes[35:39]) == "9ABZabd"


def test_emnist_with_a_wrong_label_or_without_the_split_is_refused(tmp_path, fetched):
    folder = write(tmp_path / "data", emnist_files("letters", [0, 1]))
    with pytest.raises(InputError, match=r"label 0.*from 1 to 26"):
        load(folder, dataset="EMNIST-letters")
    with pytest.raises(InputError, match="no emnist-digits"):
        load(shutil.make_archive(tmp_path / "other", "zip", folder), dataset="EMNIST-digits")
    with pytest.raises(InputError):
        load(folder, dataset="EMNIST-digits")
    assert fetched == [torchvision.datasets.EMNIST.url]


def test_svhn_has_its_images_last_and_ten_for_zero(tmp_path):
    images = write_svhn(tmp_path, [10, 1, 9])
    dataset, _ = load(tmp_path, dataset="svhn")
    assert class_names(dataset, dataset.test) == ["0", "1", "9"]
    assert np.array_equal(dataset.train.images, images.transpose(3, 2, 0, 1))


def test_svhn_that_is_damaged_is_refused(tmp_path):
    write_svhn(tmp_path, [10, 1, 9])
    path = tmp_path / "test_32x32.mat"
    with pytest.raises(InputError, match="their folder"):
        load(path, dataset="SVHN")
    for content in (path.read_bytes()[:500], b"<html>Quota exceeded</html>", b""):
        path.write_bytes(content)
        with pytest.raises(InputError, match=r"test_32x32\.mat is missing or damaged"):
            load(tmp_path, dataset="SVHN")


@pytest.mark.parametrize(("preset", "blocks"), [("dp-emnist", 5), ("dp-svhn", 0)])
def test_the_presets_run_on_files_in_the_published_layouts(tmp_path, preset, blocks):
    write_svhn(write(tmp_path, emnist_files("balanced", [0, 36] * 5)), [10, 1, 9])
    places = {
        "data_path": tmp_path,
        "out": tmp_path / "run",
        "ledgers": tmp_path / "ledgers" if blocks else None,
    }
    privacy = run_training(ClassifySettings.resolve(PRESETS[preset], places)).summary["privacy"]
    assert privacy["epsilon"] == pytest.approx(PRESETS[preset]["epsilon"], rel=0.011)
    assert len(privacy["blocks"]) == blocks
