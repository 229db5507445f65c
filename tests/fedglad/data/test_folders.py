import os
import shutil
import tarfile
import zipfile

import numpy as np
import pytest
import torch

from fedglad.config.data import DataSettings
from fedglad.core.errors import InputError
from fedglad.data import tree
from fedglad.data.partition import partition
from tests.fedglad.data.making import class_files, class_names, encode, flat, levels, load, noise, png, write

SPLIT = class_files("train/", 3) | class_files("test/", 1, first=100)


@pytest.mark.parametrize("packing", [None, "zip", "gztar"])
def test_folders_and_archives_give_the_same_despite_litter(tmp_path, packing):
    files = class_files("Pets/TRAIN/", 2, ("chat", "狗")) | class_files("Pets/Valid/", 1, ("狗",), first=50)
    files |= {"Pets/Test/狗/deeper/X.PNG": flat(100), "Pets/Test/chat/Y.Png": flat(101)}
    litter = [
        "__MACOSX/Pets/a/._0.png",
        ".DS_Store",
        "Pets/TRAIN/chat/._000.png",
        "Pets/TRAIN/chat/Thumbs.db",
    ]
    litter += ["Pets/TRAIN/.ipynb_checkpoints/0.png", "Pets/TRAIN/chat/000.png:Zone.Identifier"]
    path = write(tmp_path / "data", files | dict.fromkeys(litter, b"litter"))
    dataset, notices = load(shutil.make_archive(path, packing, path) if packing else path)
    assert (dataset.classes, notices) == (("chat", "狗"), "")
    assert (levels(dataset.train), dataset.train.labels.tolist()) == ([0, 1, 2, 3], [0, 0, 1, 1])
    assert (levels(dataset.validation), dataset.validation.labels.tolist()) == ([50], [1])
    assert (levels(dataset.test), dataset.test.labels.tolist()) == ([101, 100], [0, 1])
    assert (dataset.mean, dataset.std, dataset.flip) == ((0.5,), (0.5,), False)


def test_a_hundred_untidy_images_are_converted_and_the_rest_named(tmp_path):
    files = {f"big/{n}.png": noise(40 + n, 50, 3 + n % 2, seed=n) for n in range(60)}
    files |= {f"grey/{n}.JPG": encode(noise(70, 30 + n), "JPEG") for n in range(38)} | {"rare/0.png": flat(9)}
    bad = {
        "big/cut.png": encode(noise(64, 64))[:900],
        "big/empty.jpg": b"",
        "grey/page.jpg": b"<html>",
        "grey/vast.png": png(20_000, 20_000, 8, 0, [b""]),
        "grey/notes.txt": b"notes",
        "loose.png": flat(0),
    }
    write(tmp_path, files | bad)
    (tmp_path / "big/gone.png").symlink_to("nowhere")
    (tmp_path / "big/loop").symlink_to(tmp_path)
    for _ in ("decoded", "cached"):
        dataset, notices = load(tmp_path)
        assert len(dataset.train) + len(dataset.validation) + len(dataset.test) == 99
        assert dataset.left_out == 5
        assert dataset.train.images.shape[1:] == (3, 64, 64)
        assert "rare" in class_names(dataset, dataset.train)
        assert all(name in notices for name in [*bad, "big/gone.png", "80,000,000 pixels", "64×64"])


def test_one_colour_image_that_the_preview_misses_keeps_its_colour(tmp_path):
    files = class_files("train/", 100) | class_files("test/", 1) | {"train/cat/001.png": noise(32, 32, 3)}
    images = load(write(tmp_path, files))[0].train.images
    assert np.array_equal(images[1].permute(1, 2, 0), noise(32, 32, 3))
    assert images[2, :, 0, 0].tolist() == [2, 2, 2]


def test_two_grey_classes_at_128(tmp_path):
    scans = {
        f"{name}/{n}.png": noise(150, 180) * np.uint16(16) for name in ("ill", "well") for n in range(10)
    }
    dataset, _ = load(write(tmp_path, scans), res=128)
    assert dataset.train.images.shape == (14, 1, 128, 128)
    assert dataset.train.images.float().mean() == pytest.approx(127, abs=2)


@pytest.mark.parametrize("classes", [("bus", "train"), ("2", "10"), ("A", "a")])
def test_class_names_that_could_be_misread(tmp_path, classes):
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        for name, image in class_files(classes=classes).items():
            archive.writestr(name.replace("/", "\\"), encode(image))
    assert load(tmp_path / "data.zip")[0].classes == classes


def test_classes_match_across_accent_forms_and_letter_case(tmp_path):
    files = class_files("train/", 1, ("caf\u00e9", "tea")) | class_files("test/", 1, ("cafe\u0301", "Tea"))
    dataset, notices = load(write(tmp_path, files))
    assert class_names(dataset, dataset.test) == ["tea", "café"]
    assert "same class" in notices


def test_a_zip_with_unmarked_utf8_names(tmp_path):
    path = write(tmp_path / "data", class_files(classes=("XX", "z")))
    archive = tmp_path / "mac.zip"
    with zipfile.ZipFile(archive, "w") as writer:
        for file in path.rglob("*.png"):
            writer.write(file, file.relative_to(path))
    archive.write_bytes(archive.read_bytes().replace(b"XX/0", "é/0".encode()))
    assert load(archive)[0].classes == ("z", "é")


def test_unlabelled_test_images_are_named_and_a_split_is_made(tmp_path):
    dataset, notices = load(write(tmp_path, class_files("train/") | {"test/1.png": flat(200)}))
    assert "test/1.png" in notices
    assert len(dataset.test) == 4


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"notes.txt": b""}, "holds only notes.txt"),
        ({"1.png": flat(0)}, "not in class folders"),
        (class_files(classes=("cat",)), "only one class"),
        (class_files(count=1), "No images are left for testing"),
        (class_files("test/", 1), "no training images"),
        (class_files("train/", 1) | class_files("more/", 1), "more beside it"),
        (class_files("train/", 1) | class_files("test/", 1, ("cats", "dogs")), "name them alike"),
        (dict.fromkeys(SPLIT, b"broken"), "None of the 8 images"),
        ({"a/" * 40 + "0.png": flat(0)}, "32 folders deep"),
    ],
)
def test_a_folder_that_cannot_be_used_is_explained(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        load(write(tmp_path, files))


@pytest.mark.parametrize("packing", ["zip", "gztar"])
def test_cut_and_overgrown_archives_are_refused(tmp_path, monkeypatch, packing):
    folder = write(tmp_path / "data", SPLIT | {"zeros": bytes(4 << 20)})
    archive = shutil.make_archive(folder, packing, folder)
    with monkeypatch.context() as patch:
        patch.setattr(tree, "ALWAYS_ALLOWED_BYTES", 1 << 20)
        with pytest.raises(InputError, match="200 times its size"):
            load(archive)
    os.truncate(archive, 2000)
    with pytest.raises(InputError, match="damaged or incomplete"):
        load(archive)


def test_a_tar_is_never_unpacked_and_its_links_stay_inside(tmp_path):
    folder = write(tmp_path / "data", SPLIT)
    (folder / "train/cat/link.png").symlink_to(write(tmp_path, {"secret.png": flat(77)}) / "secret.png")
    with tarfile.open(tmp_path / "data.tar", "w") as archive:
        archive.add(folder, "data")
        archive.addfile(tarfile.TarInfo(str(tmp_path / "outside.txt")))
    dataset, notices = load(tmp_path / "data.tar")
    assert levels(dataset.train) == list(range(6))
    assert "link.png: it leads out of the archive" in notices
    assert not (tmp_path / "outside.txt").exists()


def test_clients_match_classes_by_name_when_a_site_lacks_one(tmp_path):
    files = class_files("A/", 2, ("cat", "dog")) | {"B/dog/visit/0.png": flat(10), "C/emu/0.png": flat(20)}
    write(tmp_path, files | class_files("held/", 1, ("dog", "emu"), first=30))
    options = {"client_dirs": [tmp_path / name for name in "ABC"]}
    dataset, notices = load(tmp_path / "held", **options)
    clients = partition(dataset, DataSettings(**options))
    assert [np.array(levels(dataset.train))[indices].tolist() for indices in clients] == [
        [0, 1, 2, 3],
        [10],
        [20],
    ]
    assert class_names(dataset, dataset.train) == ["cat", "cat", "dog", "dog", "dog", "emu"]
    assert class_names(dataset, dataset.test) == ["dog", "emu"]
    assert "no test images of 'cat'" in notices


def test_clients_keep_their_own_images_when_splits_are_made_and_a_file_is_bad(tmp_path):
    write(tmp_path, class_files("A/") | class_files("B/", first=100) | {"A/cat/000.png": b""})
    dataset, _ = load(client_dirs=[tmp_path / "A", tmp_path / "B"])
    first, second = (torch.tensor(levels(dataset.train))[indices] for indices in dataset.client_indices)
    assert first.max() < 100 <= second.min()
    with pytest.raises(InputError, match="count twice"):
        load(tmp_path / "A", client_dirs=[tmp_path / "A", tmp_path / "B"])
    with pytest.raises(InputError, match="count twice"):
        load(client_dirs=[tmp_path / "A" / "cat", tmp_path / "A"])
