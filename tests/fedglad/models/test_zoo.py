import pytest
import torch
import torchvision

from fedglad.core.errors import InputError
from fedglad.models.build import build_model
from fedglad.models.names import MODELS, TORCHVISION, ModelSpec


def stream(seed=0):
    return torch.Generator().manual_seed(seed)


def build(name, channels=3, seed=0):
    return build_model(ModelSpec(name), (channels, 32, 32), 4, stream(seed))


def test_the_names_are_torchvisions_classifiers():
    assert set(MODELS.families["torchvision.NAME"]) == {
        TORCHVISION + name for name in torchvision.models.list_models(torchvision.models)
    }


def test_a_bare_name_is_ours_where_we_have_one():
    names = [ModelSpec.parse(name).name for name in ("resnet18", "ResNet50", "torchvision.ResNet18")]
    assert names == ["ResNet18", "torchvision.resnet50", "torchvision.resnet18"]
    with pytest.raises(InputError, match="fixed width"):
        ModelSpec.parse("resnet50-w8")


def test_it_is_torchvisions_network_with_weights_from_the_stream():
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(3)
        original = torchvision.models.mobilenet_v3_small(num_classes=4).eval()
    x = torch.randn(2, 3, 32, 32, generator=stream())
    assert torch.equal(build("mobilenet_v3_small", seed=3).eval()(x), original(x))


@pytest.mark.parametrize("name", ["squeezenet1_1", "efficientnet_b0"])
def test_training_on_grey_images_draws_from_the_given_streams_alone(name):
    before, x = torch.get_rng_state(), torch.randn(4, 1, 32, 32, generator=stream())
    network = build(name, channels=1)
    assert torch.equal(network(x, generator=stream(1)), network(x, generator=stream(1)))
    assert not torch.equal(network(x, generator=stream(1)), network(x, generator=stream(2)))
    assert torch.equal(network(x), network(x))
    assert torch.equal(torch.get_rng_state(), before)
