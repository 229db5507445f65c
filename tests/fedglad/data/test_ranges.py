"""Parts of one dataset that are stored on different scales."""

import numpy as np
import pytest

from fedglad.core.errors import InputError
from tests.fedglad.data.making import load, noise

IMAGES, LABELS = noise(40, 32, 32), np.arange(20) % 2
A, B = IMAGES[:20], IMAGES[20:]


def read(folder, train, test, **options):
    np.savez(folder / "a.npz", x_train=train, y_train=LABELS, x_test=test, y_test=LABELS)
    dataset, _ = load(folder / "a.npz", **options)
    return np.concatenate([dataset.train.images, dataset.test.images])[:, 0]


def stray(images, value):
    images = images.copy()
    images[3, 0, 0] = value
    return images


@pytest.mark.parametrize(
    ("train", "test"),
    [
        (A / 255, B * 1.0),
        (A.astype(np.int64), B / 255),
        (A / 127.5 - 1, B * 1.0),
        (A / 255, B),
        (A * np.uint16(257), B / 255),
    ],
)
def test_each_part_is_read_on_its_own_scale(tmp_path, train, test):
    assert np.array_equal(read(tmp_path, train, test), IMAGES)


def test_clients_are_too(tmp_path):
    for name, images in (("A", A / 255), ("B", B * 1.0)):
        np.savez(tmp_path / name, x_train=images, y_train=LABELS, x_test=images, y_test=LABELS)
    dataset, _ = load(client_dirs=[tmp_path / "A.npz", tmp_path / "B.npz"])
    assert np.array_equal(dataset.train.images[:, 0], IMAGES)


def test_a_dark_part_is_not_brightened(tmp_path):
    for train in (A, A / 255, A * 1.0):
        assert np.array_equal(read(tmp_path, train, B // 3 * 1.0)[20:], B // 3)


@pytest.mark.parametrize("value", [255.01, 256, 270, -0.01, -9])
def test_a_value_just_outside_the_range_is_clipped(tmp_path, value):
    assert np.array_equal(read(tmp_path, stray(A * 1.0, value), B * 1.0)[:, 1:], IMAGES[:, 1:])


def test_bytes_of_zero_and_one_are_black_and_white(tmp_path):
    bits = IMAGES // 128
    assert np.array_equal(read(tmp_path, bits[:20], bits[20:]), bits * 255)
    assert np.array_equal(read(tmp_path, bits[:20], bits[20:] * 255), bits * 255)


@pytest.mark.parametrize(
    ("train", "test", "window"),
    [
        (A * np.uint16(16), B * np.uint16(257), None),
        (A / 255, B / 127.5 - 1, None),
        ((A - 120.0) / 60, B / 255, None),
        ((A - 120.0) / 60, B * 1.0, None),
        (A / 255, B * 1.0, (0, 255)),
        (A / 255, B * 1.0, (0, 1)),
        (A // 128, B, (0, 1)),
    ],
)
def test_scales_that_cannot_be_reconciled_are_refused_by_name(tmp_path, train, test, window):
    with pytest.raises(InputError, match=r"x_t\w+ has values from .*, and .*x_t\w+ has values from"):
        read(tmp_path, train, test, window=window)


def test_scales_that_are_mixed_within_a_part_are_refused(tmp_path):
    for train in (np.concatenate([A[:10] / 255, A[10:]]), stray(A / 255, 1.5), stray(A / 255, 300)):
        with pytest.raises(InputError, match=r"x_train has \d+ images with values up to 1"):
            read(tmp_path, train, B / 255)
    assert np.array_equal(read(tmp_path, stray(A / 255, 1.5), B / 255, window=(0, 1))[:, 1:], IMAGES[:, 1:])
