import functools
import gzip
import hashlib
import shutil
import threading
from dataclasses import replace
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest

from fedglad.config.datasets import DATASETS, IMAGENET_SUBSETS
from fedglad.core.errors import InputError
from fedglad.data.named import cifar, imagenet, mnist
from fedglad.data.named.sample import SAMPLE_PATH
from scripts.make_sample import DEBIAN_FOLDER, make_sample
from tests.fedglad.data.making import cifar10_files, class_files, flat, idx_files, levels, load, noise, write

LABELS = np.arange(60) % 10
IMAGENETTE = ["n01440764", "n02102040", "n02979186", "n03000684", "n03028079"]
IMAGENETTE += ["n03394916", "n03417042", "n03425413", "n03445777", "n03888257"]


@pytest.fixture(autouse=True)
def mirror(tmp_path, monkeypatch):
    """A folder served on loopback, which takes the place of every real address."""
    (folder := tmp_path / "mirror").mkdir()
    with HTTPServer(
        ("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=folder)
    ) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("FEDGLAD_DATA_MIRROR", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("FEDGLAD_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield folder
        server.shutdown()


def expecting(published, folder):
    """The dataset, with the checksums of the files in `folder`."""
    digests = {name: hashlib.md5((folder / name).read_bytes()).hexdigest() for name in published.checksums}
    return replace(published, checksums=digests)


def test_the_bundled_sample_is_balanced_and_small():
    dataset, notices = load()
    for split, count in ((dataset.train, 1200), (dataset.validation, 100), (dataset.test, 200)):
        assert split.labels.bincount().tolist() == [count] * 10
        assert split.images.shape[1:] == (1, 32, 32)
    assert (dataset.classes[9], dataset.flip, notices) == ("Ankle boot", True, "")
    assert (dataset.train.images[..., 2:30, 2:30] / 255).mean() == pytest.approx(dataset.mean[0], abs=0.005)
    assert SAMPLE_PATH.stat().st_size < 8e6


@pytest.mark.skipif(not DEBIAN_FOLDER.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_the_sample_is_what_its_script_makes():
    with np.load(SAMPLE_PATH) as bundled:
        assert all(np.array_equal(bundled[key], array) for key, array in make_sample(DEBIAN_FOLDER).items())
        original = gzip.decompress((DEBIAN_FOLDER / "t10k-images-idx3-ubyte.gz").read_bytes())
        assert bundled["x_test"][:100].tobytes() == original[16 : 16 + 100 * 784]


def test_every_registered_name_loads_a_function():
    assert all(callable(DATASETS.load(name)) for name in DATASETS.entries)


def test_mnist_is_downloaded_once(mirror, monkeypatch):
    folder = write(mirror / "MNIST", idx_files(noise(60, 28, 28), LABELS))
    monkeypatch.setattr(mnist, "MNIST", expecting(mnist.MNIST, folder))
    first, _ = load(dataset="mnist")
    shutil.rmtree(folder)
    assert load(dataset="MNIST")[0].train.images.equal(first.train.images)
    assert (len(first.train), first.validation, first.flip) == (60, None, False)


def test_cifar10_is_downloaded_to_the_data_path(mirror, tmp_path, monkeypatch):
    write(tmp_path / "made", cifar10_files(noise(60, 3, 32, 32), LABELS, "cifar-10-batches-py/"))
    shutil.make_archive(mirror / "CIFAR10" / "cifar-10-python", "gztar", tmp_path / "made")
    monkeypatch.setattr(cifar, "CIFAR10", expecting(cifar.CIFAR10, mirror / "CIFAR10"))
    dataset, _ = load(tmp_path / "data", dataset="cifar-10")
    assert (tmp_path / "data" / "cifar-10-python.tar.gz").is_file()
    assert np.array_equal(dataset.train.images, noise(60, 3, 32, 32)[:50])
    assert (dataset.name, dataset.official_generator, dataset.mean) == ("CIFAR10", "cifar10", cifar.MEAN)


@pytest.mark.parametrize("content", [b"<html>Quota exceeded</html>", b"\x1f\x8b other bytes", None])
def test_a_bad_download_is_not_kept_and_manual_placement_is_explained(mirror, tmp_path, content):
    write(mirror / "CIFAR100", {"cifar-100-python.tar.gz": content} if content else {})
    with pytest.raises(InputError, match=r"save it as .*cifar-100-python\.tar\.gz"):
        load(dataset="CIFAR100")
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


@pytest.mark.parametrize("place", ["", "FashionMNIST/raw"])
def test_idx_files_on_disk_need_no_download(tmp_path, place):
    write(tmp_path / "data" / place, idx_files(noise(60, 28, 28), LABELS))
    assert load(tmp_path / "data", dataset="FashionMNIST")[0].classes[1] == "Trouser"


@pytest.mark.parametrize("place", ["", "cifar-10-batches-py/"])
def test_cifar_batches_on_disk_need_no_download(tmp_path, place):
    folder = write(tmp_path / "data", cifar10_files(noise(60, 3, 32, 32), LABELS, place))
    dataset, _ = load(folder, dataset="CIFAR10", res=64)
    assert (dataset.train.images.shape, dataset.official_generator) == ((50, 3, 64, 64), None)
    with pytest.raises(InputError, match="has 10 classes, and CIFAR100 has 100"):
        load(folder / place, dataset="CIFAR100")


@pytest.mark.parametrize("others", [[], ["n00000001", "n09999999"]])
def test_a_subset_keeps_its_published_order_in_any_tree(tmp_path, others):
    cats = ["n02123045", "n02123159", "n02123394", "n02123597", "n02124075"]
    cats += ["n02129165", "n02129604", "n02128925", "n02128757", "n02127052"]
    files = class_files("train/", 1, cats + others) | class_files("val/", 1, cats + others, first=100)
    dataset, _ = load(write(tmp_path / "tree", files), dataset="imagenet-cats", res=256)
    order = dataset.train.labels.argsort()
    assert np.array(levels(dataset.train))[order].tolist() == list(range(10))
    assert (len(dataset.test), dataset.validation, dataset.classes[5]) == (10, None, "lion")
    assert (dataset.official_generator, dataset.generator_classes[5]) == ("imagenet256", 291)


def test_every_subset_names_the_synsets_that_a_tree_lacks(tmp_path):
    write(tmp_path / "tree", {"train/n00000001/0.png": flat(0)})
    for name in IMAGENET_SUBSETS:
        with pytest.raises(InputError, match=r"no training images of (n\d{8} \([^)]+\), ){10}which"):
            load(tmp_path / "tree", dataset=name)
    with pytest.raises(InputError, match="cannot be downloaded"):
        load(dataset="imagenet-a")


def test_imagenette_is_downloaded(mirror, tmp_path, monkeypatch):
    for split in ("train", "val"):
        write(tmp_path / "made", class_files(f"imagenette2-320/{split}/", 1, IMAGENETTE))
    folder = mirror / "Imagenette"
    shutil.move(
        shutil.make_archive(folder / "made", "gztar", tmp_path / "made"), folder / "imagenette2-320.tgz"
    )
    monkeypatch.setattr(imagenet, "IMAGENETTE_320", expecting(imagenet.IMAGENETTE_320, folder))
    dataset, _ = load(dataset="imagenette")
    assert (dataset.classes[0], dataset.test.images.shape[-1]) == ("tench", 128)
    assert dataset.test.labels.tolist() == levels(dataset.test) == list(range(10))
