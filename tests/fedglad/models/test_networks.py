from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fedglad.core.errors import InputError
from fedglad.models.build import build_model
from fedglad.models.names import MODELS, NORMS, ModelSpec
from fedglad.models.vit import _dropout

NARROW = [
    "ConvNet-w8",
    "AlexNet-w8",
    "VGG11-w4",
    "ResNet18-w4",
    "ResNet34-w2",
    "ResNet18ImageNet-w4",
    "ViT-w16-d2",
    "resnet20-w4",
    "cnn-w4",
    "mlp-w8-d3",
]


def stream(seed=0):
    return torch.Generator().manual_seed(seed)


def build(label, shape=(3, 40, 40), seed=0):
    return build_model(ModelSpec.parse(label), shape, 10, stream(seed))


def images(count, shape=(3, 40, 40)):
    return torch.randn(count, *shape, generator=stream(1))


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def gradient(network, x, **options):
    return flat(torch.autograd.grad(network(x, **options).square().sum(), list(network.parameters())))


@pytest.mark.parametrize(
    ("name", "side", "classes", "parameters"),
    [
        ("ConvNet", 32, 10, 320_010),
        ("AlexNet", 32, 10, 1_872_202),
        ("VGG11", 32, 10, 9_231_114),
        ("ResNet18", 32, 10, 11_173_962),
        ("ResNet34", 32, 10, 21_282_122),
        ("ResNet18ImageNet", 224, 1000, 11_689_512),
        ("ResNet20", 32, 10, 272_474),
        ("FF", 32, 10, 3073 * 256 + 257 * 256 + 257 * 10),
        ("CNN", 28, 10, 26_010 + 2 * 16 * 8 * 8),  # the paper's count is for one channel
        ("ViT", 32, 10, 49 * 512 + 65 * 512 + 6 * (6 * 512 * 512 + 7 * 512) + 2 * 512 + 513 * 10),
    ],
)
def test_published_sizes(name, side, classes, parameters):
    with torch.device("meta"):
        network = MODELS.load(name)(ModelSpec(name), (3, side, side), classes)
    assert sum(p.numel() for p in network.parameters()) == parameters


@pytest.mark.parametrize("label", NARROW)
def test_weights_are_pytorchs_defaults_from_the_given_stream_alone(label):
    before = torch.get_rng_state()
    network = build(label, seed=5)
    assert torch.equal(torch.get_rng_state(), before)

    spec = ModelSpec.parse(label)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(5)
        expected = MODELS.load(spec.name)(spec, (3, 40, 40), 10)
    assert torch.equal(flat(network.parameters()), flat(expected.parameters()))


def test_threads_build_independently():
    def weights(seed):
        return flat(build("ResNet18-w4", seed=seed).parameters())

    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(weights, range(8)), map(weights, range(8))))


@pytest.mark.parametrize("label", NARROW)
@pytest.mark.parametrize("shape", [(1, 64, 64), (3, 50, 67)])
def test_fused_is_the_same_function(label, shape):
    network, x = build(label, shape), images(2, shape)
    torch.testing.assert_close(network.embed(x, fused=True), network.embed(x), rtol=1e-3, atol=1e-3)
    fused, stock = (gradient(network, x, fused=fused, generator=stream()) for fused in (True, False))
    assert (fused - stock).norm() < 1e-2 * stock.norm()  # rounding may tip a ReLU the other way


@pytest.mark.parametrize("norm", NORMS)
def test_every_norm_trains(norm):
    network, x = build_model(ModelSpec("ConvNet", 8, norm=norm), (3, 40, 40), 10, stream()), images(3)
    torch.testing.assert_close(gradient(network, x, fused=True), gradient(network, x), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("label", NARROW)
def test_per_example_gradients_match_a_loop(label):
    network, x = build(label).double(), images(2).double()

    def loss(parameters, image):
        return torch.func.functional_call(network, parameters, image[None]).square().sum()

    batched = torch.vmap(torch.func.grad(loss), (None, 0))(dict(network.named_parameters()), x)
    for i in range(len(x)):
        torch.testing.assert_close(flat(g[i] for g in batched.values()), gradient(network, x[i, None]))


@pytest.mark.parametrize("label", ["ConvNet-w8", "AlexNet-w8", "ResNet18-w4", "ViT-w16-d2"])
def test_second_derivatives_match_finite_differences(label):
    network = build(label).double()

    def input_gradient(x):
        return torch.autograd.grad(network(x).square().sum(), x, create_graph=True)[0].square().sum()

    x, direction = images(2).double().requires_grad_().split(1)
    slope = (torch.autograd.grad(input_gradient(x), x)[0] * direction).sum()
    difference = (input_gradient(x + 1e-8 * direction) - input_gradient(x - 1e-8 * direction)) / 2e-8
    assert float(slope.detach()) == pytest.approx(float(difference.detach()), rel=1e-3)


@pytest.mark.parametrize("label", NARROW)
def test_stock_layers_own_every_parameter_and_take_an_empty_batch(label):
    network = build(label)
    owners = {type(module) for module in network.modules() if list(module.parameters(recurse=False))}
    assert owners <= {nn.Conv2d, nn.Linear, nn.GroupNorm, nn.LayerNorm, nn.Embedding}
    assert not gradient(network, images(0), generator=stream()).any()


def test_vit_matches_pytorchs_transformer():
    vit, x = build("ViT-w128-d2", (3, 32, 32)).double(), images(2, (3, 32, 32)).double()
    tokens = F.conv2d(x, vit.patches.weight.view(128, 3, 4, 4), vit.patches.bias, stride=4).flatten(2).mT
    tokens = torch.cat([torch.zeros(2, 1, 128), tokens], 1) + vit.positions.weight
    for block in vit.blocks:
        layer = nn.TransformerEncoderLayer(
            128, 2, 128, 0, "gelu", batch_first=True, norm_first=True, device="meta"
        )
        layer.norm1, layer.norm2 = block.attention_norm, block.mlp_norm
        layer.linear1, layer.linear2, layer.self_attn.out_proj = block.mlp_in, block.mlp_out, block.merge
        weights = torch.cat([block.query.weight, block.key.weight, block.value.weight])
        layer.self_attn.in_proj_weight, layer.self_attn.in_proj_bias = nn.Parameter(weights), None
        tokens = layer(tokens)
    torch.testing.assert_close(vit.embed(x), vit.norm(tokens[:, 0]))


def test_dropout_follows_the_generator_and_the_mode():
    vit, x = build("ViT-w16-d2"), images(2)
    assert torch.equal(vit(x, generator=stream(1)), vit(x, generator=stream(1)))
    assert not torch.equal(vit(x, generator=stream(1)), vit(x, generator=stream(2)))
    assert torch.equal(vit(x), vit.eval()(x, generator=stream(1)))


def test_dropout_zeroes_a_tenth_and_keeps_the_mean():
    dropped = _dropout(torch.ones(100_000), stream())
    assert float((dropped == 0).float().mean()) == pytest.approx(0.1, abs=0.005)
    assert float(dropped.mean()) == pytest.approx(1, abs=0.005)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (ModelSpec("ConvNet", 8, 6), "at least 64 px"),
        (ModelSpec("ConvNet", 6, norm="group"), "multiple of 4"),
        (ModelSpec("ViT", 200), "attention heads"),
        (ModelSpec("ResNet18ImageNet", 4), "one pixel"),
    ],
)
def test_impossible_networks_are_explained(spec, message):
    with pytest.raises(InputError, match=message):
        build_model(spec, (1, 32, 32), 10, stream())
