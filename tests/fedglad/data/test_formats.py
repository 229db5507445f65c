"""The formats that hold many images in one file, and torch Datasets."""

import gzip
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import Subset, TensorDataset

from fedglad.core.errors import InputError
from fedglad.data import decoding
from fedglad.data.readers import arrays
from fedglad.data.readers.python import PythonData
from tests.fedglad.data.making import (
    cifar10_files,
    encode,
    idx,
    idx_files,
    load,
    noise,
    python2_batch,
    write,
)

IMAGES, LABELS = noise(60, 3, 32, 32), np.arange(60) % 10
CHANNELS_LAST = IMAGES.transpose(0, 2, 3, 1)


def assert_holds_the_images(dataset):
    assert np.array_equal(torch.cat([dataset.train.images, dataset.test.images]), IMAGES)
    assert np.array_equal(torch.cat([dataset.train.labels, dataset.test.labels]), LABELS)
    assert (dataset.train.images.dtype, dataset.train.labels.dtype) == (torch.uint8, torch.int64)
    assert (len(dataset.train), dataset.validation) == (50, None)


def as_splits(images, labels):
    return {"x_train": images[:50], "y_train": labels[:50], "x_test": images[50:], "y_test": labels[50:]}


class Touches:
    """Creates a file if it is ever unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize(
    ("images", "labels"),
    [
        (IMAGES, LABELS),
        (np.asfortranarray(CHANNELS_LAST), LABELS[:, None].astype(np.uint8)),
        (IMAGES / np.float32(255), np.eye(10)[LABELS]),
        (IMAGES / 127.5 - 1, LABELS + 1.0),
        (CHANNELS_LAST.astype(">i4"), np.array(list("abcdefghij"))[LABELS]),
        (np.concatenate([CHANNELS_LAST, np.full((60, 32, 32, 1), 255, np.uint8)], 3), LABELS),
    ],
)
def test_npz_in_any_layout_and_range(tmp_path, images, labels):
    np.savez_compressed(tmp_path / "data.npz", **as_splits(images, labels))
    assert_holds_the_images(load(tmp_path / "data.npz")[0])


def test_a_large_npz_is_mapped_and_never_read_whole(tmp_path, monkeypatch):
    for module in (arrays, decoding):
        monkeypatch.setattr(module, "IN_MEMORY_BYTES", 1000)
    np.savez(tmp_path / "plain.npz", **as_splits(IMAGES, LABELS))
    assert_holds_the_images(load(tmp_path / "plain.npz")[0])
    np.savez_compressed(tmp_path / "packed.npz", **as_splits(IMAGES, LABELS))
    assert_holds_the_images(load(tmp_path / "packed.npz")[0])
    assert isinstance(arrays.read_arrays(tmp_path / "packed.npz")[0].images.array.base.base, np.memmap)


def test_pt_with_class_names_or_as_a_pair(tmp_path):
    images, labels = torch.tensor(IMAGES), torch.tensor(LABELS)
    torch.save(as_splits(images, labels) | {"classes": list("jihgfedcba")}, tmp_path / "data.pt")
    dataset, _ = load(tmp_path)
    assert_holds_the_images(dataset)
    assert dataset.classes == tuple("jihgfedcba")
    torch.save((images, labels), tmp_path / "pair.pt")
    assert len(load(tmp_path / "pair.pt")[0].train) == 40


def test_an_image_with_nan_is_named(tmp_path):
    images = IMAGES / 255
    images[7, 0, 0, 0] = np.nan
    np.savez(tmp_path / "data.npz", **as_splits(images, LABELS))
    dataset, notices = load(tmp_path / "data.npz")
    assert "x_train[7]: it holds NaN" in notices
    assert np.array_equal(dataset.train.labels, np.delete(LABELS[:50], 7))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"arr_0": IMAGES}, "holds arr_0"),
        ({"x_train": IMAGES}, "no y_train"),
        ({"x": IMAGES, "y": LABELS[1:]}, "60 images and 59 labels"),
        ({"x": IMAGES.reshape(60, -1), "y": LABELS}, r"shape \(60, 3072\)"),
        ({"x": IMAGES[:0], "y": LABELS[:0]}, "at least one image"),
        ({"x": IMAGES, "y": LABELS / 3}, "whole numbers"),
        ({"x": IMAGES, "y": np.full((60, 4), 2)}, "not rows of 0 and 1"),
        ({"x": IMAGES, "y": LABELS, "classes": ["a", "b"]}, "2 class names"),
        ({"x": IMAGES, "y": LABELS.astype(object)}, "Python objects"),
    ],
)
def test_a_wrong_npz_is_explained(tmp_path, content, message):
    np.savez(tmp_path / "data.npz", **content)
    with pytest.raises(InputError, match=message):
        load(tmp_path / "data.npz")


def test_nothing_in_a_pickle_runs(tmp_path):
    touches = Touches(tmp_path / "touched")
    torch.save({"images": touches}, tmp_path / "data.pt")
    write(
        tmp_path / "cifar", cifar10_files(IMAGES, LABELS) | {"data_batch_2": pickle.dumps({b"data": touches})}
    )
    for name, message in (("data.pt", "without running code"), ("cifar", "data_batch_2")):
        with pytest.raises(InputError, match=message):
            load(tmp_path / name)
    assert not touches.path.exists()


def test_idx_is_padded_with_black_gzipped_or_not(tmp_path):
    digits = noise(20, 28, 28)
    files = idx_files(digits, LABELS[:20])
    files["train-images-idx3-ubyte.gz"] = idx(digits)
    files["t10k-labels.idx1-ubyte"] = gzip.decompress(files.pop("t10k-labels-idx1-ubyte.gz"))
    dataset, _ = load(write(tmp_path, files))
    assert np.array_equal(dataset.train.images[:, 0], np.pad(digits, ((0, 0), (2, 2), (2, 2))))
    assert np.array_equal(dataset.test.labels, LABELS[:20])
    assert "2 black pixels" in dataset.preprocessing


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"<html>quota</html>", "not an IDX file"),
        (b"", "Cannot read"),
        (idx(noise(20, 28, 28))[:-1], "header declares"),
        (gzip.compress(idx(noise(20, 28, 28)))[:500], "Cannot read"),
        (b"\0\0\x08\3" + b"\xff" * 12, "header declares"),
    ],
    ids=["page", "empty", "cut", "cut gzip", "vast"],
)
def test_a_bad_idx_file_is_named(tmp_path, content, message):
    write(tmp_path, idx_files(noise(20, 28, 28), LABELS[:20]) | {"t10k-images-idx3-ubyte.gz": content})
    with pytest.raises(InputError, match=message) as refusal:
        load(tmp_path)
    assert "t10k-images" in str(refusal.value)


@pytest.mark.parametrize("by_columns", [False, True])
@pytest.mark.filterwarnings("ignore:.*(numpy.core|align)")
def test_cifar10_python_version(tmp_path, by_columns):
    files = cifar10_files(IMAGES, LABELS, by_columns=by_columns)
    as_numpy_reads_it = pickle.loads(files["data_batch_1"], encoding="bytes")[b"data"]
    assert np.array_equal(as_numpy_reads_it, IMAGES[:10].reshape(10, -1))
    dataset, _ = load(write(tmp_path, files))
    assert_holds_the_images(dataset)
    assert dataset.classes[3] == "c3"
    (tmp_path / "data_batch_4").unlink()
    with pytest.raises(InputError, match="lacks data_batch_4"):
        load(tmp_path)


def test_cifar100_python_and_both_binary_versions(tmp_path):
    rows, names = IMAGES.reshape(60, -1), [f"c{n}" for n in range(10)]
    listed = "\n".join(names).encode() + b"\n\n"
    ten = np.split(np.column_stack([LABELS, rows]).astype(np.uint8), 6)
    hundred = np.column_stack([LABELS // 5, LABELS, rows]).astype(np.uint8)
    versions = [
        {f"data_batch_{n + 1}.bin": ten[n].tobytes() for n in range(5)}
        | {"test_batch.bin": ten[5].tobytes(), "batches.meta.txt": listed},
        {
            "train.bin": hundred[:50].tobytes(),
            "test.bin": hundred[50:].tobytes(),
            "fine_label_names.txt": listed,
        },
        {
            "train": python2_batch(rows[:50], LABELS[:50], b"fine_labels"),
            "test": pickle.dumps({"data": rows[50:], "fine_labels": LABELS[50:].tolist()}, protocol=4),
            "meta": pickle.dumps({"fine_label_names": names}),
        },
    ]
    for number, files in enumerate(versions):
        dataset, _ = load(write(tmp_path / str(number), files))
        assert_holds_the_images(dataset)
        assert list(dataset.classes) == names


def test_hugging_face_parquet(tmp_path):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    features = {"img": {"_type": "Image"}, "label": {"_type": "ClassLabel", "names": list("jihgfedcba")}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    cells = [{"bytes": encode(image), "path": None} for image in CHANNELS_LAST]
    shards = {
        "train-00000-of-00002": (cells[:30], LABELS[:30]),
        "train-00001-of-00002": ([*cells[30:50], {"bytes": b"?", "path": None}], LABELS[30:51]),
        "test-00000-of-00001": (cells[50:], LABELS[50:]),
        "unlabeled-00000-of-00001": (cells[:2], [-1, -1]),
    }
    write(tmp_path, {"README.md": b"", "data/.keep": b"", "logo.png": noise(8, 8)})
    for name, (images, labels) in shards.items():
        table = pa.table({"img": images, "label": labels}, metadata=metadata)
        pq.write_table(table, tmp_path / "data" / f"{name}.parquet", row_group_size=7)
    dataset, notices = load(tmp_path)
    assert_holds_the_images(dataset)
    assert dataset.classes == tuple("jihgfedcba")
    assert "00002.parquet[20]: it is not an image" in notices
    assert "unlabeled" in notices
    pq.write_table(pa.table({"img": cells, "caption": ["a"] * 60}), tmp_path / "other.parquet")
    with pytest.raises(InputError, match="--label-column one of: caption"):
        load(tmp_path / "other.parquet")
    with pytest.raises(InputError, match="as parquet"):
        load(write(tmp_path, {"other.parquet": b"version https://git-lfs"}) / "other.parquet")


class Pictures(torch.utils.data.Dataset):
    classes = tuple("jihgfedcba")

    def __len__(self):
        return 60

    def __getitem__(self, index):
        return Image.fromarray(CHANNELS_LAST[index]), int(LABELS[index])


def test_torch_datasets_of_tensors_or_pictures():
    for whole in (TensorDataset(torch.tensor(IMAGES) / 255, torch.tensor(LABELS)), Pictures()):
        train, test = Subset(whole, range(50)), Subset(whole, range(50, 60))
        assert_holds_the_images(load(datasets=(train, test))[0])
    dataset, _ = load(datasets=(train, Subset(whole, [3]), test))
    assert (dataset.classes, dataset.validation.labels.tolist()) == (Pictures.classes, [3])
    assert len(load(datasets=whole)[0].test) == 10


@pytest.mark.parametrize(
    "images", [IMAGES, CHANNELS_LAST, torch.tensor(IMAGES) / 255], ids=["bytes", "channels last", "floats"]
)
def test_images_and_labels_as_arrays_or_tensors(images):
    splits = (images[:50], torch.tensor(LABELS[:50])), (images[50:], LABELS[50:].tolist())
    assert_holds_the_images(load(datasets=splits)[0])
    for data in ((images, LABELS), Pictures()):
        named, _ = load(datasets=PythonData(data, classes=list("qrstuvwxyz")))
        assert (named.classes, len(named.test)) == (tuple("qrstuvwxyz"), 10)


@pytest.mark.parametrize(
    ("datasets", "options", "message"),
    [
        (torch.tensor(IMAGES), {}, "Give one torch Dataset"),
        (IMAGES, {}, "Give one torch Dataset"),
        ((IMAGES, LABELS[:7]), {}, "60 images and 7 labels"),
        (PythonData((IMAGES, LABELS), classes=["a", "b"]), {}, "there are 2 class names"),
        (PythonData((IMAGES, LABELS), classes="abcdefghij"), {}, "a list of names"),
        (PythonData(clients=(IMAGES, LABELS)), {}, "the data of each site"),
        (TensorDataset(torch.tensor(IMAGES)), {}, "pairs"),
        (Pictures(), {"dataset": "MNIST"}, "not both"),
    ],
)
def test_wrong_torch_datasets_are_explained(datasets, options, message):
    with pytest.raises(InputError, match=message):
        load(datasets=datasets, **options)
