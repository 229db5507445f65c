import pytest
import torch
import torch.nn.functional as F

from fedglad.privacy.copies import CopyDetector
from tests.fedglad.data.making import load

RARE = 8


@pytest.fixture(scope="module")
def real():
    train = load()[0].train
    common = train.labels != RARE
    return train.images[common][:600] / 255, train.labels[common][:600], train.images[~common][:6] / 255


def noise(like, deviation):
    return deviation * torch.randn(like.shape, generator=torch.Generator().manual_seed(0))


def rough(images):
    """As a few steps of fitting leave an image: soft, pale and speckled."""
    return 0.4 * (images + F.avg_pool2d(images, 3, 1, 1)) + 0.1 + noise(images, 0.06)


@pytest.mark.parametrize("change", [rough, lambda x: rough(x).flip(3), lambda x: F.avg_pool2d(x, 4)])
@pytest.mark.parametrize("jitter", [0, 0.01])
def test_an_image_stored_ten_times_is_found_in_its_copy(real, change, jitter):
    common, _, rare = real
    stored = rare.repeat(10, 1, 1, 1)
    stored = stored + noise(stored, jitter)
    found = CopyDetector([common, stored]).compare(change(stored.view(10, *rare.shape).mean(0)))
    assert found.copies.all()
    assert found.nearest.tolist() == list(range(600, 606))


@pytest.mark.parametrize("change", [lambda x: x, rough])
@pytest.mark.parametrize("nearest", [True, False])
def test_means_of_five_are_seldom_flagged(real, change, nearest):
    images, labels, _ = real
    apart = torch.cdist(*[images.flatten(1)] * 2)
    members = ((apart if nearest else noise(apart, 1)) + 1e3 * (labels[:, None] != labels)).argsort()[:, :5]
    assert CopyDetector([images, images[:50]]).compare(change(images[members].mean(1))).copies.sum() <= 6


def test_a_picture_of_nothing_copies_nothing(real):
    blank = torch.full((1, 1, 32, 32), 0.5)
    for images in (real[0], real[0][:1], blank):
        assert not CopyDetector([images]).compare(torch.cat([blank, blank + noise(blank, 0.2)])).copies.any()
