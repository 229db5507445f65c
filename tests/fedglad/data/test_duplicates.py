import io

import numpy as np
import pytest
import torch
from PIL import Image

from fedglad.data.duplicates import duplicate_ids
from tests.fedglad.data.making import encode, load, noise


@pytest.fixture(scope="module")
def clothes():
    return load()[0].test.images


def resaved(images, quality):
    files = (encode(image[0].numpy(), "JPEG", quality=quality) for image in images)
    return torch.from_numpy(np.stack([np.asarray(Image.open(io.BytesIO(file))) for file in files]))[:, None]


def test_copies_share_the_place_of_the_first(clothes):
    first = clothes[:100]
    jitter = 3 * torch.randn(first.shape, generator=torch.Generator().manual_seed(0))
    altered = [values.clamp(0, 255).byte() for values in (first + jitter, first * 1.1, first + 10.0)]
    ids = duplicate_ids(first, first, resaved(first, 75), *altered)
    assert ids.dtype == torch.int64
    assert ids.tolist() == list(range(100)) * 6


def test_similar_clothes_stay_apart(clothes):
    assert len(duplicate_ids(clothes).unique()) >= 0.997 * len(clothes)


def test_hundreds_of_noisy_copies_are_one_picture(clothes):
    jitter = 2 * torch.randn(300, 1, 32, 32, generator=torch.Generator().manual_seed(0))
    assert duplicate_ids((clothes[:1] + jitter).clamp(0, 255).byte()).tolist() == [0] * 300


def test_colour_and_the_level_of_a_blank_tell_pictures_apart():
    shape = torch.from_numpy(noise(4, 4)).repeat_interleave(8, 0).repeat_interleave(8, 1)
    images = torch.zeros(5, 3, 32, 32, dtype=torch.uint8)
    images[0, :2], images[1, 1:], images[2:4], images[4] = shape, shape, 7, 8
    assert duplicate_ids(images).tolist() == [0, 1, 2, 2, 4]


def test_no_images_have_no_ids():
    assert duplicate_ids(torch.zeros(0, 1, 32, 32, dtype=torch.uint8)).tolist() == []
