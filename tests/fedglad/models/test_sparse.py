import random
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from fedglad.models.build import build_model
from fedglad.models.names import ModelSpec
from fedglad.models.sparse import Backward, sparse_pass
from tests.fedglad.models.masked import masked, touched_filters

LAYERS = {
    "plain": lambda: nn.Conv2d(4, 10, 3, padding=1),
    "no bias": lambda: nn.Conv2d(4, 10, 3, bias=False),
    "strided": lambda: nn.Conv2d(4, 10, (3, 2), stride=(2, 3), padding=(0, 1)),
    "dilated": lambda: nn.Conv2d(4, 10, 3, dilation=2, padding=2),
    "grouped": lambda: nn.Conv2d(8, 12, 3, groups=4),
    "depthwise": lambda: nn.Conv2d(10, 10, 3, 2, 1, groups=10),
    "depthwise, doubling": lambda: nn.Conv2d(5, 10, 3, groups=5),
    "one channel": lambda: nn.Conv2d(4, 1, 1),
    "same, uneven": lambda: nn.Conv2d(4, 10, (4, 3), padding="same"),
    "valid": lambda: nn.Conv2d(4, 10, 3, padding="valid"),
    "reflected": lambda: nn.Conv2d(4, 10, 3, padding="same", padding_mode="reflect"),
    "transposed": lambda: nn.ConvTranspose2d(4, 10, 3, 2, 1, output_padding=1),
    "transposed, grouped": lambda: nn.ConvTranspose2d(4, 12, 3, 2, groups=2, dilation=2),
    "1d": lambda: nn.Conv1d(4, 10, 3, 2),
    "3d": lambda: nn.Conv3d(4, 10, 2, groups=2),
}
pytestmark = [
    pytest.mark.filterwarnings("ignore:Using padding='same'"),
    pytest.mark.usefixtures("narrow_layers_sliced"),
]


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def gradients(layer, x, upstream, context):
    with context:
        y = layer(x)
    return y, torch.autograd.grad(y, (x, *layer.parameters()), upstream.to(y.dtype))


def problem(layer):
    """An input, and a gradient whose channels differ clearly in size."""
    x = torch.randn(3, layer.in_channels, *[7] * (layer.weight.ndim - 2), dtype=layer.weight.dtype)
    upstream = torch.randn_like(layer(x)).sign()
    scales = 1 + torch.randperm(layer.out_channels)
    return x.requires_grad_(), upstream * scales.view(-1, *[1] * (x.ndim - 2))


def assert_as_masked(layer, x, upstream, backward, **tolerances):
    sparse = gradients(layer, x, upstream, backward.recording())
    torch.testing.assert_close(sparse, gradients(layer, x, upstream, masked(layer, backward)), **tolerances)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("backward", [Backward(0.3), Backward(0.5, seed=1)], ids=["top", "random"])
def test_gradients_are_those_of_a_masked_dense_pass(name, backward):
    layer = LAYERS[name]().double()
    assert_as_masked(layer, *problem(layer), backward)


def test_any_geometry_in_either_layout():
    draws = random.Random(0)
    for _ in range(60):
        groups, pick = draws.randint(1, 4), draws.randint
        sizes = groups * pick(1, 3), groups * pick(1, 5), pick(1, 3)
        layer = nn.Conv2d(*sizes, pick(1, 2), pick(0, 2), pick(1, 2), groups, bias=draws.random() < 0.5)
        layout = draws.choice([torch.contiguous_format, torch.channels_last])
        x, upstream = (one.contiguous(memory_format=layout) for one in problem(layer.double()))
        backward = Backward(draws.uniform(0.01, 0.99), draws.choice([None, 1]))
        assert_as_masked(layer.to(memory_format=layout), x, upstream, backward)


def test_a_lone_group_of_a_strided_pointwise_convolution():
    layer = nn.Conv2d(32, 32, 1, 2, groups=8).to(memory_format=torch.channels_last)
    x = torch.randn(4, 32, 16, 16).contiguous(memory_format=torch.channels_last).requires_grad_()
    assert_as_masked(layer, x, torch.randn(4, 32, 8, 8), Backward(0.01), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["plain", "grouped", "depthwise"])
def test_under_autocast(name):
    layer = LAYERS[name]()
    x, upstream = problem(layer)
    with torch.autocast("cpu", torch.bfloat16):
        assert_as_masked(layer, x, upstream, Backward(0.3), rtol=0.02, atol=0.2)


@pytest.mark.parametrize("name", ["plain", "grouped"])
def test_weights_only_leaves_the_input_gradient_exact(name):
    layer = LAYERS[name]().double()
    x, upstream = problem(layer)
    _, found = gradients(layer, x, upstream, Backward(0.3, weights_only=True).recording())
    torch.testing.assert_close(found[0], torch.autograd.grad(layer(x), x, upstream)[0])
    torch.testing.assert_close(found[1:], gradients(layer, x, upstream, masked(layer, Backward(0.3)))[1][1:])


def test_by_hand():
    weight = torch.tensor([1.0, 2.0, 3.0]).view(3, 1, 1, 1).requires_grad_()
    x = torch.tensor([[[5.0, 7.0]]], requires_grad=True)  # one image, with no batch axis
    with Backward(0.4).recording():
        y = F.conv2d(input=x, weight=weight)
    y.backward(torch.tensor([[[3.0, 3.0]], [[4.0, -4.0]], [[7.0, 0.0]]]))  # scores 3, 4 and 3.5
    assert weight.grad.flatten().tolist() == [0, 4 * 5 - 4 * 7, 0]
    assert x.grad.flatten().tolist() == [8, -8]


def test_the_count_rounds_down_but_not_to_nothing():
    assert [Backward(0.2).count(64), Backward(0.29).count(100), Backward(0.01).count(8)] == [12, 29, 1]


@pytest.mark.parametrize(("name", "inputs"), [("plain", 4), ("depthwise", 2)])
def test_the_work_is_sliced_not_masked(name, inputs):
    layer, shapes = LAYERS[name](), []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.convolution_backward.default:
                shapes.append((args[0].shape[1], args[1].shape[1]))
            return func(*args, **kwargs or {})

    x, upstream = problem(layer)
    with Watch():
        gradients(layer, x, upstream, Backward(0.2).recording())
    assert shapes == [(2, inputs)]


def test_what_stays_dense():
    layer = LAYERS["plain"]()
    x, upstream = problem(layer)
    dense = torch.autograd.grad(layer(x), (x, *layer.parameters()), upstream)
    found = []
    with Backward(0.2).recording():
        found.append(gradients(layer, x, upstream, Backward(1.0).recording())[1])
        elsewhere = threading.Thread(
            target=lambda: found.append(gradients(layer, x, upstream, torch.enable_grad())[1])
        )
        elsewhere.start()
        elsewhere.join()
        fixed = F.conv2d(x, layer.weight.detach(), padding=1)
    torch.testing.assert_close(found, [dense, dense], rtol=0, atol=0)
    torch.testing.assert_close(torch.autograd.grad(fixed, x, upstream)[0], dense[0])
    assert sparse_pass() is None


def test_a_second_derivative_is_refused():
    layer = LAYERS["plain"]()
    x, _ = problem(layer)
    with Backward(0.5).recording():
        y = layer(x)
    with pytest.raises(RuntimeError, match="second derivative"):
        torch.autograd.grad(y.sum(), x, create_graph=True)


@pytest.mark.parametrize(
    ("name", "norm"),
    [
        ("ConvNet", "instance"),
        ("ConvNet", "none"),
        ("AlexNet", "auto"),
        ("ResNet18", "auto"),
        ("CNN", "auto"),
    ],
)
@pytest.mark.parametrize("backward", [Backward(0.4), Backward(0.4, seed=3)], ids=["top", "random"])
def test_fused_networks_are_sparse_too(name, norm, backward):
    network = build_model(ModelSpec(name, 8, None, norm), (1, 32, 32), 3, torch.Generator().manual_seed(0))
    images, labels = torch.randn(3, 1, 32, 32), torch.arange(3)
    found = []
    for context, fused in ((backward.recording(), True), (masked(network, backward), False)):
        network.zero_grad()
        with context:
            F.cross_entropy(network(images, fused=fused), labels).backward()
        found.append(torch.cat([parameter.grad.flatten() for parameter in network.parameters()]))
        assert all(count <= 0.4 * filters for count, filters in touched_filters(network))
    assert (found[0] - found[1]).norm() < 1e-3 * found[1].norm()


def test_torchvision_networks_are_sparse_too():
    network = build_model(ModelSpec.parse("squeezenet1_1"), (1, 32, 32), 3, torch.Generator().manual_seed(0))
    with Backward(0.25).recording():
        network(torch.randn(2, 1, 32, 32)).sum().backward()
    assert all(0 < count <= filters // 4 for count, filters in touched_filters(network))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("keep", "filters"), [(0.2, [128, 25]), (0.5, [128, 128])])
def test_only_layers_that_gain_time_are_sliced(fused, keep, filters, monkeypatch):
    monkeypatch.undo()
    network = build_model(ModelSpec("ConvNet", 128, 2), (1, 8, 8), 3, torch.Generator())
    with Backward(keep).recording():
        network(torch.randn(4, 1, 8, 8), fused=fused).square().sum().backward()
    assert [int(block.conv.weight.grad.flatten(1).any(1).sum()) for block in network.blocks] == filters
