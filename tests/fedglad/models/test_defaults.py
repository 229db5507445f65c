from dataclasses import replace

import pytest
import torch

from fedglad.config.classify import ClassifySettings
from fedglad.config.distill import DistillSettings
from fedglad.core.errors import InputError
from fedglad.models.build import build_model
from fedglad.models.names import ModelSpec


@pytest.mark.parametrize(
    ("given", "side", "label"),
    [
        ({}, 64, "ConvNet-w32-d4"),
        ({}, 128, "ConvNet-w32-d4-s2"),
        ({}, 256, "ConvNet-w32-d4-s4"),
        ({"depth": 4}, 128, "ConvNet-w32-d4-s2"),
        ({"depth": 5}, 128, "ConvNet-w32-d5"),
        ({"model": "ConvNet"}, 128, "ConvNet-w32-d5"),  # as every stored run of 0.1.0 names it
    ],
)
def test_the_default_model_strides_over_large_images_and_the_narrow_pool_with_it(given, side, label):
    settings = DistillSettings.resolve(given)
    assert (spec := settings.network.spec(side)).label == label
    assert ModelSpec.parse(label).label == label
    assert [one.stride for one in settings.evaluation.pool_specs(spec)] == [spec.stride] * 4 + [1]


@pytest.mark.parametrize("label", ["ConvNet-w4-d2-s2", "ConvNet-w4-d2-s4", "AlexNet-w4-s2", "ResNet20-w4-s3"])
def test_a_stride_is_the_same_network_on_a_smaller_image(label):
    spec = ModelSpec.parse(label)
    large, small = (
        build_model(one, (3, side, side), 2, torch.Generator().manual_seed(0))
        for one, side in ((spec, 8 * spec.stride), (replace(spec, stride=1), 8))
    )
    images = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(1))
    enlarged = images.repeat_interleave(spec.stride, 2).repeat_interleave(spec.stride, 3)
    torch.testing.assert_close(large(enlarged, fused=True), small(images), atol=1e-4, rtol=1e-4)


def test_a_transformer_takes_no_stride():
    with pytest.raises(InputError, match="takes no stride"):
        ModelSpec.parse("ViT-s2")


@pytest.mark.parametrize(
    ("given", "norm"), [({}, "batch"), ({"epsilon": 1}, "group"), ({"norm": "auto"}, "group")]
)
def test_resnet20_has_batch_norm_unless_it_is_private_or_was_stored_with_auto(given, norm):
    assert ClassifySettings.resolve({"model": "resnet20"} | given).network.spec(32).norm == norm
