import numpy as np
import pytest
import torch
from scipy import ndimage

from fedglad.core.errors import InputError
from fedglad.training.augmentation import Augmentation, Draw

ALL = "color_crop_cutout_flip_scale_rotate"
FAMILIES = ALL.split("_")
LARGEST = 1 - 2**-24


def stream(seed=0):
    return torch.Generator().manual_seed(seed)


def images(*shape):
    return torch.randn(shape, generator=stream(1), dtype=torch.float64)


def apply(family, x, *uniforms):
    return Draw(family, torch.tensor([uniforms])).apply(x[None])[0]


def test_parse():
    assert Augmentation.parse(ALL, flip=True).families == tuple(FAMILIES)
    assert Augmentation.parse("Rotate_flip_crop_crop", flip=False).families == ("crop", "rotate")
    with pytest.raises(InputError, match="Did you mean color"):
        Augmentation.parse("colour_crop", flip=True)


@pytest.mark.parametrize("strategy", ["none", "flip"])
def test_no_family_changes_nothing(strategy):
    x = images(4, 1, 8, 8)
    assert Augmentation.parse(strategy, flip=False)(x, stream()) is x


def test_every_family_is_drawn_and_only_from_the_generator():
    augmentation, before = Augmentation.parse(ALL, flip=True), torch.get_rng_state()
    assert {augmentation.draw(1, stream(seed)).family for seed in range(60)} == set(FAMILIES)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("channels", [1, 3])
def test_color_is_brightness_then_saturation_then_contrast(channels):
    x = images(channels, 5, 6)
    expected = x + 0.25
    expected = (expected - expected.mean(0)) * 0.5 + expected.mean(0)
    expected = (expected - expected.mean()) * 1.375 + expected.mean()
    torch.testing.assert_close(apply("color", x, 0.75, 0.25, 0.875), expected)


def test_crop_shifts_by_up_to_an_eighth_and_fills_with_zeros():
    x = images(2, 16, 32)
    expected = torch.zeros_like(x)
    expected[:, 2:, :-4] = x[:, :-2, 4:]
    assert torch.equal(apply("crop", x, 0, LARGEST, 0), expected)
    assert torch.equal(apply("crop", x, 0.5, 0.5, 0), x)


def test_cutout_erases_half_of_each_side_and_may_overhang():
    x = images(2, 16, 32)
    expected = x.clone()
    expected[:, 4:12, :8] = 0
    assert torch.equal(apply("cutout", x, 0.5, 0, 0), expected)


def test_flip_mirrors_half_of_the_draws():
    x = images(2, 4, 5)
    assert torch.equal(apply("flip", x, 0.49, 0, 0), x.flip(2))
    assert torch.equal(apply("flip", x, 0.51, 0, 0), x)


def test_scale_matches_scipy():
    x, factors, centre = images(1, 12, 20), np.array([1 / 1.2, 1.2]), np.array([5.5, 9.5])
    expected = ndimage.affine_transform(
        x[0], np.diag(factors), centre * (1 - factors), order=1, mode="grid-constant"
    )
    np.testing.assert_allclose(apply("scale", x, 0, LARGEST, 0)[0], expected, atol=1e-4)


@pytest.mark.parametrize(("uniform", "degrees"), [(0, 15), (0.75, -7.5)])
def test_rotate_matches_scipy(uniform, degrees):
    x = images(1, 12, 20)
    expected = ndimage.rotate(x[0], -degrees, reshape=False, order=1, mode="grid-constant")
    np.testing.assert_allclose(apply("rotate", x, uniform, 0, 0)[0], expected, atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_rows_share_parameter_sets(family):
    draw, x = Augmentation.parse(family, flip=True).draw(3, stream()), images(4, 3, 16, 16)
    rows = torch.tensor([2, 0, 2, 1])
    for image, row, actual in zip(x, rows, draw.apply(x, rows), strict=True):
        torch.testing.assert_close(actual, apply(family, image, *draw.uniforms[row].tolist()))
    with pytest.raises(ValueError, match="3 parameter sets for 4 images"):
        draw.apply(x)


@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_match_finite_differences(family):
    draw, x = Augmentation.parse(family, flip=True).draw(2, stream()), images(2, 2, 4, 5).requires_grad_()
    assert torch.autograd.gradcheck(draw.apply, x)
    try:
        assert torch.autograd.gradgradcheck(draw.apply, x, images(2, 2, 4, 5).requires_grad_())
    except RuntimeError as error:
        if "grid_sampler_2d_backward is not implemented" not in str(error):
            raise
        pytest.skip("this PyTorch cannot differentiate grid_sample twice")


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "x", [torch.ones(0, 3, 8, 8), torch.ones(2, 1, 9, 9).bfloat16(), torch.ones(2, 3, 8, 8, device="meta")]
)
def test_shape_type_and_device_are_kept(family, x):
    """The meta device holds no values, so passing there shows that none is read back to the host."""
    y = Augmentation.parse(family, flip=True)(x, stream())
    assert (y.shape, y.dtype, y.device) == (x.shape, x.dtype, x.device)
