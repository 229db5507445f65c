"""What folders and files are taken to mean."""

import json
import shutil

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

from fedglad.core.errors import InputError
from fedglad.data.readers.python import PythonData
from tests.fedglad.data.making import (
    class_files,
    encode,
    everything,
    flat,
    levels,
    load,
    noise,
    pictures,
    splits,
    write,
)

PETS = ("cat", "dog")


def held(dataset):
    """Each client's levels."""
    return [np.array(levels(dataset.train))[indices].tolist() for indices in dataset.client_indices]


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("training_set/{}", "test_set/{}"),
        ("seg_train/seg_train/{}", "seg_test/seg_test/{}"),
        ("Training Data/{}", "Testing Data/{}"),
        ("TrainSet/{}", "testset/{}"),
        ("cars_train/{}", "cars_test/{}"),
        ("train/images/{}", "hold-out/{}"),
        ("my_test_data/train/{}/images", "my_test_data/evaluation/{}/images"),
        ("{}/train", "{}/test"),
        ("train/part_1/{}", "test/{}"),
    ],
)
def test_splits_under_other_names(tmp_path, train, test):
    files = {}
    for place, name in enumerate(PETS):
        files |= pictures(train.format(name), 2, 10 + 2 * place) | pictures(test.format(name), 1, 50 + place)
    dataset, _ = load(write(tmp_path, files))
    assert (dataset.classes, splits(dataset)) == (PETS, [[10, 11, 12, 13], [], [50, 51]])


@pytest.mark.parametrize("pattern", ["fold_{}", "images_part_{}", "Batch {}", "HAM_images_00{}", "set{}"])
def test_numbered_pieces_are_pooled(tmp_path, pattern):
    files = class_files(pattern.format(0) + "/", 3) | class_files(pattern.format(1) + "/", 3, first=6)
    dataset, _ = load(write(tmp_path, files))
    assert (dataset.classes, len(everything(dataset)), dataset.client_indices) == (PETS, 12, None)


@pytest.mark.parametrize(
    "classes",
    [
        ("valid", "invalid"),
        ("mask", "no_mask"),
        ("cat_images", "dog_images"),
        ("class_1", "class_2"),
        ("ant", "bee", "bullet train", "cow", "test tube"),
    ],
)
def test_classes_whose_names_mislead(tmp_path, classes):
    files = {f"{name}/{n}.png": flat(10 * place + n) for place, name in enumerate(classes) for n in range(5)}
    dataset, _ = load(write(tmp_path, files))
    assert (set(dataset.classes), len(everything(dataset))) == (set(classes), len(files))


@pytest.mark.parametrize(
    "others",
    [
        class_files("extra/", 1, first=200),
        class_files("train_augmented/", 1, first=200),
        class_files("train_masks/", 1, first=200),
        class_files("test_hard/", 1, first=200),
        pictures("seg_pred", 2, 200),
        pictures("train/unlabeled", 2, 200),
        pictures("train/cat/masks", 2, 200),
        pictures("train/dog/Thumbnails", 2, 200),
        {"train/cat/000_mask.png": flat(200), "train/dog/002_segmentation.png": flat(201)},
        {"train/cat/mask_001.png": flat(200), "train/cat/000_mask_1.png": flat(201)},
        {"banner.png": flat(200)},
    ],
)
def test_images_of_another_role_are_named_and_left_out(tmp_path, others):
    files = class_files("train/", 2) | class_files("test/", 1, first=50)
    dataset, notices = load(write(tmp_path, files | others))
    assert (dataset.classes, splits(dataset)) == (PETS, [[0, 1, 2, 3], [], [50, 51]])
    assert all(name in notices for name in others)


@pytest.mark.parametrize("packed", [False, True])
def test_sites_with_splits_are_clients(tmp_path, packed):
    files = class_files("pacs/art/train/", 1) | class_files("pacs/art/test/", 1, first=50)
    files |= pictures("pacs/sketch/train/dog", 2, 10) | pictures("pacs/sketch/test/cat", 1, 60)
    path = write(tmp_path / "data", files)
    dataset, notices = load(shutil.make_archive(path, "zip", path) if packed else path, summary=True)
    assert (dataset.classes, held(dataset), levels(dataset.test)) == (PETS, [[0, 1], [10, 11]], [50, 51, 60])
    assert "site/split/class folders: 4 training, 3 test images" in notices
    assert dataset.test.set_aside
    assert "2 clients: art, sketch" in notices
    assert "cat (1), dog (3)" in notices
    assert load(path, layout="any/split/class")[0].client_indices is None


def test_sites_without_splits_need_a_telling_name_or_the_flag(tmp_path):
    for folder, (one, other) in {"plain": ("art", "photo"), "named": ("Hospital A", "site_2")}.items():
        write(tmp_path / folder, class_files(f"{one}/") | class_files(f"{other}/", first=100))
    with pytest.raises(
        InputError, match=r"--layout site/class takes cat, dog.*--layout class takes art, photo"
    ):
        load(tmp_path / "plain")
    chosen, named = load(tmp_path / "plain", layout="site/class")[0], load(tmp_path / "named")[0]
    assert held(chosen) == held(named)
    assert max(held(named)[0]) < 100 <= min(held(named)[1])
    assert load(tmp_path / "plain", layout="class")[0].classes == ("art", "photo")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (class_files() | pictures("test"), "test looks like a split"),
        (pictures("train") | pictures("query"), "train looks like a split"),
        (class_files() | {"labels.xlsx": b"PK"}, "Save it as CSV"),
        (class_files() | class_files("val/"), "val looks like a split"),
        (pictures("train_images") | pictures("test_images"), "not in class folders"),
        (pictures("images_part_1") | pictures("images_part_2"), "give --layout class"),
        (pictures("images") | pictures("masks"), "not in class folders"),
        (class_files() | {f"masks/{n:03}.png": flat(0) for n in range(20)}, "may be masks"),
        (class_files("fold1/train/") | class_files("fold2/train/"), "each with splits of its own"),
        (
            class_files("train_real/") | class_files("train_fake/") | class_files("test/"),
            "could be the train",
        ),
        (class_files("train/a/") | class_files("train/b/"), "--layout split/site/class"),
    ],
)
def test_a_doubtful_tree_is_refused(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        load(write(tmp_path, files))


def test_the_legacy_layout_takes_every_image_below_the_top_folders(tmp_path):
    files = class_files("a/", 2) | class_files("b/", 2, first=4) | {"a/cat/000_mask.png": flat(9)}
    found = everything(load(write(tmp_path, files), layout="legacy")[0])
    assert found == dict.fromkeys([0, 1, 2, 3, 9], "a") | dict.fromkeys([4, 5, 6, 7], "b")


@pytest.mark.parametrize("folder", ["test", "test/unknown", "test/images", "test/test", "Test/unlabeled"])
def test_an_unlabelled_test_folder_is_left_out_and_a_split_is_made(tmp_path, folder):
    dataset, notices = load(write(tmp_path, class_files("train/") | pictures(folder, 3, 200)))
    assert (dataset.classes, max(everything(dataset)), dataset.test.set_aside) == (PETS, 19, True)
    assert "3 images of the test split that have no labels" in notices


IMAGES = np.stack([flat(level) for level in range(30)])
TRAINING = {"x_train": IMAGES[:20], "y_train": np.arange(20) % 2}


@pytest.mark.parametrize("names", [{}, {"classes": PETS}])
@pytest.mark.parametrize("labels", [{}, {"y_test": [-1] * 10}, {"y_test": [np.nan] * 10}])
def test_an_unlabelled_test_array_is_left_out(tmp_path, labels, names):
    np.savez(tmp_path / "a.npz", **TRAINING, x_test=IMAGES[20:], **labels, **names)
    dataset, _ = load(tmp_path / "a.npz")
    assert (len(dataset.classes), sorted(everything(dataset))) == (2, list(range(20)))


def test_minus_one_is_a_class_only_where_the_training_data_has_it(tmp_path):
    for train, tested in (([-1, 1], [20, 21, 22]), ([0, 1], [21, 22])):
        np.savez(
            tmp_path / "a.npz", x_train=IMAGES[:2], y_train=train, x_test=IMAGES[20:23], y_test=[-1, 1, 1]
        )
        dataset, _ = load(tmp_path / "a.npz")
        assert (dataset.classes, levels(dataset.test)) == (tuple(map(str, train)), tested)


def test_arrays_of_another_role_do_not_join_the_training_data(tmp_path):
    more = {"x_dev": IMAGES[20:22], "y_dev": [0, 1], "x_extra": IMAGES[22:], "y_extra": [0] * 8}
    np.savez(tmp_path / "a.npz", **TRAINING, **more)
    dataset, notices = load(tmp_path / "a.npz")
    assert (levels(dataset.validation), max(everything(dataset))) == ([20, 21], 21)
    assert "x_extra" in notices
    np.savez(tmp_path / "b.npz", images=IMAGES[:4], labels=[0, 1] * 2, split=["train"] * 2 + ["test"] * 2)
    assert splits(load(tmp_path / "b.npz")[0]) == [[0, 1], [], [2, 3]]


def leaf(first, users=("u0", "u1")):
    data = {
        user: {"x": (IMAGES[first + 2 * n :][:2].reshape(2, -1) / 255).tolist(), "y": [0, 1]}
        for n, user in enumerate(users)
    }
    return json.dumps({"users": users, "num_samples": [2] * len(users), "user_data": data}).encode()


def test_leafs_users_are_the_clients(tmp_path):
    files = {"train/all_data_0.json": leaf(2), "train/all_data_1.json": leaf(6, ["u2"])}
    files |= {"test/all_data_0.json": leaf(20), "all_data/all_data_0.json": leaf(10)}
    dataset, notices = load(write(tmp_path, files))
    assert (held(dataset), levels(dataset.test)) == ([[2, 3], [4, 5], [6, 7]], [20, 21, 22, 23])
    assert "all_data/all_data_0.json" in notices
    assert load(tmp_path, client_column="none")[0].client_indices is None
    with pytest.raises(InputError, match="as LEAF's images"):
        load(write(tmp_path, {"train/all_data_0.json": leaf(2)[:-9]}))


@pytest.mark.parametrize("kind", ["parquet", "npz"])
def test_files_are_splits_by_their_names_and_never_by_default(tmp_path, kind):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")

    def save(name, first):
        path, images = tmp_path / f"{name}.{kind}", IMAGES[first : first + 2]
        if kind == "npz":
            np.savez(path, images=images, labels=[0, 1])
        else:
            pq.write_table(pa.table({"image": list(map(encode, images)), "label": [0, 1]}), path)

    save("extra-00000-of-00001", 10)
    save("final", 12)
    with pytest.raises(InputError, match="If they are splits"):
        load(tmp_path)
    for first, name in enumerate(
        ("train-00000-of-00002-ab12", "train-00001-of-00002-c9f3", "dev", "holdout")
    ):
        save(name, 2 * first)
    dataset, notices = load(tmp_path)
    assert splits(dataset) == [[0, 1, 2, 3], [4, 5], [6, 7]]
    assert "extra-00000" in notices


def test_test_data_takes_the_place_of_the_clients_own_even_if_it_is_one_of_them(tmp_path):
    for first, site in ((0, "A"), (10, "B")):
        write(
            tmp_path / site, class_files("train/", 1, first=first) | class_files("test/", 1, first=first + 2)
        )
    sites = {"client_dirs": [tmp_path / "A", tmp_path / "B"]}
    for path in ("B", "B/test"):
        assert splits(load(tmp_path / path, **sites)[0]) == [[0, 1, 10, 11], [], [12, 13]]
    assert not load(tmp_path / "B", **sites)[0].test.set_aside
    with pytest.raises(InputError, match="count twice"):
        load(tmp_path / "B/train", **sites)


def test_torch_datasets_are_clients_only_when_called_so():
    a, b, c = (TensorDataset(torch.tensor(IMAGES[n : n + 2]), torch.arange(2)) for n in (2, 4, 6))
    dataset, _ = load(datasets=PythonData(c, [a, b]))
    assert (held(dataset), levels(dataset.test)) == ([[2, 3], [4, 5]], [6, 7])
    assert held(load(datasets=PythonData(clients={"z": (a, c), "y": b.tensors}))[0]) == [[2, 3], [4, 5]]
    for sites in ([a, b], [a, b, c], [a, b, c, a]):
        with pytest.raises(InputError, match=r"clients=\[a, b, c\]"):
            load(datasets=sites)


def test_nothing_is_counted_in_what_is_said_of_private_data(tmp_path):
    files = {f"{name}/{n}.png": noise(32, 32, seed=n) for name in PETS for n in range(37)}
    _, notices = load(write(tmp_path / "pets", files), private=True, summary=True)
    assert "2 classes: cat, dog." in notices
    assert [word for word in notices.split() if word.strip("(),.").isdigit()] == ["2"]


@pytest.mark.parametrize(
    ("odd", "options"), [(noise(30, 30), {}), (noise(28, 28) * np.uint16(4), {"window": (0, 200)})]
)
def test_in_private_data_one_image_may_not_change_how_the_rest_are_prepared(tmp_path, odd, options):
    write(tmp_path, {f"{name}/{n}.png": noise(28, 28, seed=n) for name in PETS for n in range(5)})
    assert len(load(tmp_path, private=True, res=32, **options)[0].train) == 6
    assert len(load(write(tmp_path, {"cat/odd.png": odd}), res=32, **options)[0].train) == 7
    with pytest.raises(InputError, match="Store them alike"):
        load(tmp_path, private=True, res=32, **options)
