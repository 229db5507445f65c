import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedglad.data.source import Role
from fedglad.data.splitting import complete_splits
from fedglad.errors import InputError
from fedglad.events import ignore
from tests.fedglad.data.making import class_files, levels, load, write


def table(roles, labels):
    return [np.bincount(labels[roles == role], minlength=labels.max() + 1).tolist() for role in Role]


def test_missing_splits_are_stratified_and_every_class_keeps_a_training_image():
    labels = np.repeat(np.arange(4), [100, 10, 2, 1])
    roles = complete_splits(np.zeros_like(labels), labels, np.arange(113), None, ignore)
    assert table(roles, labels) == [[70, 7, 1, 1], [10, 1, 0, 0], [20, 2, 1, 0]]


@pytest.mark.parametrize(("sizes", "tested"), [([100, 8], [5, 1]), ([15_000, 5_000], [192, 64])])
def test_a_generative_model_keeps_nearly_all_its_images(sizes, tested):
    labels = np.repeat([0, 1], sizes)
    roles = complete_splits(np.zeros_like(labels), labels, np.arange(len(labels)), None, ignore, sparing=True)
    assert table(roles, labels)[1:] == [[0, 0], tested]


def test_holdout_takes_exactly_that_many_and_leaves_the_test_split():
    labels, given_roles = (
        np.repeat([0, 1, 0, 1], [60, 30, 5, 5]),
        np.repeat([Role.TRAIN, Role.TEST], [90, 10]),
    )
    assert np.array_equal(complete_splits(given_roles, labels, np.arange(100), None, ignore), given_roles)
    roles = complete_splits(given_roles, labels, np.arange(100), 10, ignore)
    assert table(roles, labels) == [[53, 27], [7, 3], [5, 5]]
    with pytest.raises(InputError, match="88 or fewer"):
        complete_splits(given_roles, labels, np.arange(100), 89, ignore)


@settings(derandomize=True, deadline=None, max_examples=50, database=None)
@given(st.integers(0, 2**32 - 1), st.integers(2, 6), st.integers(20, 60))
def test_no_group_is_ever_divided(seed, classes, count):
    random = np.random.default_rng(seed)
    labels, groups = random.integers(0, classes, 300), random.integers(0, count, 300)
    roles = complete_splits(np.zeros_like(labels), labels, groups, None, ignore)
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
        "".join(f"{name[4:]}\t{group}\n\n" for name, group in rows).encode("utf-16"),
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
        ("000.png,cat,a", "more than two columns"),
    ],
)
def test_a_wrong_groups_file_is_explained(tmp_path, lines, message):
    write(tmp_path, class_files("data/train/", 1) | class_files("data/test/", 1, first=2))
    (tmp_path / "groups.csv").write_text(lines)
    with pytest.raises(InputError, match=message):
        load(tmp_path / "data", groups=tmp_path / "groups.csv")
