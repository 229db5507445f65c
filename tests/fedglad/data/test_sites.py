"""Data of a site that only trains, or only tests."""

import pytest

from fedglad.config.data import DataSettings
from fedglad.core.errors import InputError
from fedglad.data.loading import load_test_data, load_training_data
from tests.fedglad.data.making import class_files, flat, levels, write

DECLARED = ("dog", "eel", "cat")


def test_data_without_splits_is_used_whole_and_matched_by_name(tmp_path):
    settings = DataSettings(data_path=write(tmp_path, class_files("", 2, ("Cat", "dog"))))
    training, test = (
        load_training_data(settings, classes=DECLARED),
        load_test_data(settings, classes=DECLARED),
    )
    assert (training.classes, len(training.test), len(test.train)) == (DECLARED, 0, 0)
    assert training.train.labels.tolist() == test.test.labels.tolist() == [2, 2, 0, 0]


def test_each_side_takes_its_own_splits(tmp_path):
    files = class_files("train/", 1) | class_files("val/", 1, first=10) | class_files("test/", 1, first=20)
    settings = DataSettings(data_path=write(tmp_path, files))
    training, test = load_training_data(settings), load_test_data(settings)
    assert (levels(training.train), training.validation) == ([0, 1], None)
    assert (levels(test.validation), levels(test.test)) == ([10, 11], [20, 21])


def test_a_site_may_hold_one_class_in_folders_by_patient(tmp_path):
    settings = DataSettings(data_path=write(tmp_path, {"eel/p1/0.png": flat(0), "eel/p2/0.png": flat(1)}))
    assert load_training_data(settings, classes=DECLARED).train.labels.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (class_files("", 1, ("cat", "dogs")), "not expected: 'dogs'"),
        (class_files("test/", 1), "no readable training"),
    ],
)
def test_a_strange_class_or_no_training_split_is_explained(files, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load_training_data(DataSettings(data_path=write(tmp_path, files)), classes=DECLARED)
