import pytest
import torch

import stylegan_xl
from stylegan_xl.errors import ConfigurationError
from stylegan_xl.provenance import Provenance
from stylegan_xl.remodel import remodel
from stylegan_xl.schedule import altered
from stylegan_xl.statistics import input_magnitudes, update_w_avg

Z = torch.randn(2, 64, generator=torch.Generator().manual_seed(0))


def small(**overrides):
    return stylegan_xl.create("compact", **{"channels": 4, "w_dim": 8, "classes": 3, "seed": 1} | overrides)


def test_growing_gives_the_released_layouts():
    grown = altered(stylegan_xl.architecture("imagenet16"), [7, 7, 7], 3, 1000)
    assert grown == stylegan_xl.architecture("imagenet128")


def test_a_grown_generator_keeps_its_stem_and_its_record():
    old = small()
    old.provenance = Provenance(official="cifar10")
    new = remodel(old, heads=[3], img_channels=1, classes=range(3))
    assert new(Z, [0, 2]).shape == (2, 1, 64, 64)
    assert torch.equal(*(G.to_f(G.mapping(Z, [0, 2]), 2) for G in (old, new)))
    assert new.provenance == old.provenance
    for layer, magnitude in input_magnitudes(new, new.mapping(Z, [0, 2])):
        assert 1 / 4 < layer.magnitude_ema / magnitude < 4


def test_classes_can_be_reordered_and_colours_merged():
    old = small()
    new = remodel(old, img_channels=1, classes=[2, None, 0, 1])
    torch.testing.assert_close(new(Z, [0, 3]), old(Z, [2, 1]).mean(1, keepdim=True))


def test_an_unconditional_generator_gains_classes_without_changing_and_loses_them_again():
    old = small(classes=0, img_channels=1)
    conditional = remodel(old, img_channels=3, classes=[None, None])
    torch.testing.assert_close(conditional(Z, [0, 1]), old(Z).expand(-1, 3, -1, -1))
    torch.testing.assert_close(remodel(conditional, img_channels=1, classes=[])(Z), old(Z))


def test_a_head_needs_a_stem():
    shallow = stylegan_xl.architecture("compact")
    with pytest.raises(ConfigurationError, match="too few layers"):
        altered(shallow.model_copy(update={"layers": shallow.layers[-3:]}), [4], 3, 10)


def test_the_average_w_is_each_class_s_own():
    generator = small()
    update_w_avg(generator, torch.Generator().manual_seed(1))
    z = torch.randn(4000, 64, generator=torch.Generator().manual_seed(2))
    means = torch.stack([generator.mapping(z, [k] * len(z))[:, 0].mean(0) for k in range(3)])
    torch.testing.assert_close(generator.mapping.w_avg, means, atol=0.12, rtol=0)
    assert (means[0] - means[1]).abs().max() > 0.3
