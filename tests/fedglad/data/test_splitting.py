from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedglad.core.errors import InputError
from fedglad.data import decoding
from fedglad.data.source import Role
from fedglad.data.splitting import complete_splits
from tests.fedglad.data.making import class_files, levels, load, noise, write


def table(roles, labels):
    return [np.bincount(labels[roles == role], minlength=labels.max() + 1).tolist() for role in Role]


def test_missing_splits_are_stratified_and_every_class_keeps_a_training_image():
    labels = np.repeat(np.arange(4), [100, 10, 2, 1])
    roles = complete_splits(np.zeros_like(labels), labels, np.arange(113), None)
    assert table(roles, labels) == [[70, 7, 1, 1], [10, 1, 0, 0], [20, 2, 1, 0]]


@pytest.mark.parametrize(("sizes", "tested"), [([100, 8], [5, 1]), ([15_000, 5_000], [192, 64])])
def test_a_generative_model_keeps_nearly_all_its_images(sizes, tested):
    labels = np.repeat([0, 1], sizes)
    roles = complete_splits(np.zeros_like(labels), labels, np.arange(len(labels)), None, sparing=True)
    assert table(roles, labels)[1:] == [[0, 0], tested]


def test_holdout_takes_exactly_that_many_and_leaves_the_test_split():
    labels, given_roles = (
        np.repeat([0, 1, 0, 1], [60, 30, 5, 5]),
        np.repeat([Role.TRAIN, Role.TEST], [90, 10]),
    )
    assert np.array_equal(complete_splits(given_roles, labels, np.arange(100), None), given_roles)
    roles = complete_splits(given_roles, labels, np.arange(100), 10)
    assert table(roles, labels) == [[53, 27], [7, 3], [5, 5]]
    with pytest.raises(InputError, match="88 or fewer"):
        complete_splits(given_roles, labels, np.arange(100), 89)


@settings(derandomize=True, deadline=None, max_examples=50, database=None)
@given(st.integers(0, 2**32 - 1), st.integers(2, 6), st.integers(20, 60))
def test_no_group_is_ever_divided(seed, classes, count):
    random = np.random.default_rng(seed)
    labels, groups = random.integers(0, classes, 300), random.integers(0, count, 300)
    roles = complete_splits(np.zeros_like(labels), labels, groups, None)
    assert all(len(set(roles[groups == group])) <= 1 for group in range(count))
    assert set(roles) == set(Role)
    assert 0.1 < np.mean(roles == Role.TEST) < 0.4


def test_a_groups_file_keeps_each_patient_in_one_split_however_it_is_saved(tmp_path):
    files = class_files(count=30)
    folder, path = write(tmp_path / "data", files), tmp_path / "groups.csv"
    rows = [(name, f"patient {level // 3}") for level, name in enumerate(files)]
    saved = [
        "".join(f"{name},{group}\n" for name, group in rows).encode(),
        "".join(
            f"{name.replace('/', chr(92))};{group}\r\n" for name, group in [("file", "id"), *rows]
        ).encode("utf-8-sig"),
        "".join(f"{name[4:]}\t{group}\n\n" for name, group in rows).encode(),
        "".join(f'"{folder / name}", "{group}"\n' for name, group in rows).encode(),
    ]
    results = []
    for content in saved:
        path.write_bytes(content)
        dataset, _ = load(folder, groups=path)
        splits = (dataset.train, dataset.validation, dataset.test)
        results.append([{level // 3 for level in levels(split)} for split in splits])
    assert [len(patients) for patients in results[0]] == [14, 2, 4]
    assert len(set().union(*results[0])) == 20
    assert results == [results[0]] * 4


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("000.png,a\n001.png,b\n002.png,c", r"no group for .*003\.png"),
        ("000.png,a\n001.png,b\n002.png,c\n003.png,a", "share the groups a"),
        ("000.png,a\n000.png,b", "in two groups"),
        ("000.png,cat,a", "--group-column one of: 2, 3"),
    ],
)
def test_a_wrong_groups_file_is_explained(tmp_path, lines, message):
    write(tmp_path, class_files("data/train/", 1) | class_files("data/test/", 1, first=2))
    (tmp_path / "groups.csv").write_text(lines)
    with pytest.raises(InputError, match=message):
        load(tmp_path / "data", groups=tmp_path / "groups.csv")


def stored_thrice(folder):
    images = noise(100, 8, 8).repeat(4, axis=1).repeat(4, axis=2) // 2
    copies = np.concatenate([images, images, images + 5 + noise(100, 32, 32) % 4])
    np.savez(folder / "a.npz", images=copies, labels=np.arange(300) % 2)
    return folder / "a.npz"


def pictures_in(split):
    """The nearest original of each image."""
    originals = noise(100, 8, 8).reshape(100, -1) // 2
    cells = split.images[:, 0, ::4, ::4].flatten(1).numpy().astype(int)
    return set(np.abs(cells[:, None] - originals).sum(axis=2).argmin(axis=1).tolist())


@pytest.mark.parametrize("in_memory_bytes", [1 << 28, 1000])
def test_copies_stay_on_one_side_of_the_splits_that_are_made(tmp_path, monkeypatch, in_memory_bytes):
    monkeypatch.setattr(decoding, "IN_MEMORY_BYTES", in_memory_bytes)
    dataset, notices = load(stored_thrice(tmp_path))
    parts = dataset.train, dataset.validation, dataset.test
    assert [(len(split), len(pictures_in(split))) for split in parts] == [(210, 70), (30, 10), (60, 20)]
    assert [split.set_aside for split in parts] == [False, True, True]
    assert "copies" not in notices
    assert all(
        label == number % 2 for label in (0, 1) for number in pictures_in(of_class(dataset.test, label))
    )


def of_class(split, label):
    return replace(split, images=split.images[split.labels == label])


def test_copies_may_be_left_to_fall_anywhere_and_are_then_counted(tmp_path):
    dataset, notices = load(stored_thrice(tmp_path), duplicates="anywhere")
    assert pictures_in(dataset.train) & pictures_in(dataset.test)
    assert "of the 60 test images are exact or near copies of training images" in notices


def test_overlap_between_the_users_own_splits_is_counted(tmp_path):
    images, labels = noise(30, 32, 32), np.arange(30) % 2
    np.savez(
        tmp_path / "a.npz", x_train=images[:20], y_train=labels[:20], x_test=images[17:], y_test=labels[17:]
    )
    dataset, notices = load(tmp_path / "a.npz")
    assert (len(dataset.train), len(dataset.test), dataset.test.set_aside) == (20, 13, False)
    assert "3 of the 13 test images are exact or near copies of training images" in notices


def test_data_that_is_all_one_picture_is_still_split_and_says_so(tmp_path):
    np.savez(tmp_path / "a.npz", images=noise(1, 32, 32).repeat(20, axis=0), labels=np.arange(20) % 2)
    assert "4 of the 4 test images are exact or near copies" in load(tmp_path / "a.npz")[1]
