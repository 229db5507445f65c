"""The native block against the stock layers in float64."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fedglad.models.block import ConvBlock
from fedglad.models.kernel.binding import NativeBlock, load_kernel


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """The tensors of every call to the kernel."""
    if load_kernel() is None:
        pytest.skip("needs a C++ compiler")
    seen, run = [], NativeBlock.run

    def record(self, **tensors):
        seen.append({name for name, tensor in tensors.items() if tensor is not None})
        run(self, **tensors)

    monkeypatch.setattr(NativeBlock, "run", record)
    return seen


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def make_block(inputs, outputs, norm="instance", **options):
    with torch.device("meta"):
        block = ConvBlock(inputs, outputs, norm, **options)
    state = {
        name: normal(*t.shape, seed=i).to(t.dtype) for i, (name, t) in enumerate(block.state_dict().items())
    }
    block.load_state_dict(state, assign=True)
    return block


def results(block, x, fused, shortcut=None):
    """The output, and the gradient of a random projection of it to everything."""
    leaves = {"x": x.detach().requires_grad_()}
    if shortcut is not None:
        leaves["shortcut"] = shortcut.detach().requires_grad_()
    y = block(leaves["x"], fused, leaves.get("shortcut"))
    leaves |= {name: p for name, p in block.named_parameters() if p.requires_grad}
    gradients = torch.autograd.grad(y, list(leaves.values()), normal(*y.shape, seed=9).to(y.dtype))
    return {"y": y.detach()} | dict(zip(leaves, gradients, strict=True))


def assert_matches_float64(block, x, shortcut=None):
    actual = results(block, x, True, shortcut)
    exact = results(copy.deepcopy(block).double(), x.double(), False, shortcut)
    for name, expected in exact.items():
        error = (actual[name] - expected).abs().max()
        assert error <= 3e-5 * expected.abs().max() + 1e-8, name


@pytest.mark.parametrize("seed", range(120))
def test_any_block_matches_the_stock_layers(seed, calls):
    choose = random.Random(seed).choice
    inputs, outputs = choose([1, 2, 3, 4, 8, 17, 32, 70]), choose([1, 5, 8, 16, 24, 33, 64])
    stride, pool = choose([1, 1, 1, 2]), choose(["none", "average", "max"])
    options = {
        "kernel": choose([3, 3, 3, 5, 5, 7, 1 if stride == 1 else 3]),
        "bias": choose([True, False]),
        "relu": choose([True, False]),
    }
    block = make_block(inputs, outputs, choose(["instance", "none"]), stride=stride, pool=pool, **options)
    images, height, width = choose([1, 2, 7]), choose([3, 4, 9, 16]), choose([4, 5, 8, 19, 35])
    x = normal(images, inputs, height, width, seed=seed + 100)
    x = x.contiguous(memory_format=choose([torch.contiguous_format, torch.channels_last]))
    shortcut = normal(images, outputs, height, width) if (stride, pool, seed % 2) == (1, "none", 1) else None

    assert_matches_float64(block, x, shortcut)
    assert len(calls) == 2


@pytest.mark.parametrize(("inputs", "side"), [(1, 16), (8, 16), (8, 2)])
def test_batches_of_many_shards_match(inputs, side):
    assert_matches_float64(make_block(inputs, 20, relu=False), normal(9000 // side**2, inputs, side, side))


def test_a_large_offset_does_not_cancel_the_variance():
    block, x = make_block(1, 4, kernel=1, relu=False), normal(2, 1, 64, 64) + 1000
    torch.testing.assert_close(block(x, True).double(), block.double()(x.double()), rtol=0, atol=1e-3)


def test_a_tie_in_max_pooling_goes_to_the_first_pixel():
    assert_matches_float64(make_block(1, 16, "none", pool="max"), torch.ones(1, 1, 8, 8))


@pytest.mark.parametrize("pool", ["none", "average", "max"])
def test_nan_reaches_the_output_of_its_own_image_only(pool):
    x = normal(3, 8, 4, 4)
    x[1, 0, 0, 0] = torch.nan
    y = make_block(8, 8, pool=pool)(x, True)
    assert y[1].isnan().all()
    assert y[[0, 2]].isfinite().all()


@pytest.mark.parametrize("inputs", [3, 16])
def test_threads_change_no_bit(inputs, monkeypatch):
    block, x = make_block(inputs, 24, pool="average"), normal(37, inputs, 16, 16)
    alone = results(block, x, True)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    with ThreadPoolExecutor(2) as pool:
        for shared in pool.map(lambda _: results(block, x, True), range(2)):
            torch.testing.assert_close(shared, alone, rtol=0, atol=0)


@pytest.mark.parametrize("inputs", [1, 8])
def test_only_the_wanted_gradients_are_computed(inputs, calls):
    block, x = make_block(inputs, 8), normal(2, inputs, 8, 8)
    everything = results(block, x, True)

    block(x, True).backward(normal(2, 8, 8, 8, seed=9))
    assert "dx" not in calls[-1]
    assert torch.equal(block.conv.weight.grad, everything["conv.weight"])

    assert torch.equal(results(block.requires_grad_(False), x, True)["x"], everything["x"])
    assert not calls[-1] & {"dweight", "dscale", "dshift"}


def test_second_derivatives_and_vmap_are_refused():
    block, x = make_block(1, 8), normal(2, 1, 8, 8).requires_grad_()
    with pytest.raises(RuntimeError, match="fused=False"):
        torch.autograd.grad(block(x, True).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="functorch"):
        torch.vmap(lambda image: block(image[None], True))(x)


@pytest.mark.parametrize("stride", [1, 2])
def test_autocast_uses_the_kernel(stride, calls):
    block, x = make_block(8, 8, stride=stride, relu=False), normal(2, 8, 8, 8).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        y = block(x, True)
    y.square().sum().backward()
    assert len(calls) == 2
    torch.testing.assert_close(y, block(x.float()), rtol=0, atol=0.05)


@pytest.mark.parametrize(
    ("norm", "images", "dtype"),
    [
        ("layer", 2, torch.float32),
        ("none", 2, torch.float64),
        ("instance", 0, torch.float32),
    ],
)
def test_what_the_kernel_lacks_falls_back(norm, images, dtype, calls):
    block, x = make_block(3, 8, norm).to(dtype), normal(images, 3, 8, 8).to(dtype)
    torch.testing.assert_close(block(x, True), block(x))
    assert not calls


def test_the_torch_back_end_turns_the_kernel_off(monkeypatch, calls):
    monkeypatch.setenv("STYLEGAN_XL_BACKEND", "torch")
    block, x = make_block(3, 8), normal(2, 3, 8, 8)
    torch.testing.assert_close(block(x, True), block(x))
    assert not calls


def test_wrong_sizes_never_reach_the_kernel(calls):
    block = make_block(8, 8)
    with pytest.raises(RuntimeError, match="channels"):
        block(normal(2, 5, 8, 8), True)
    with pytest.raises(RuntimeError, match="size"):
        block(normal(2, 8, 8, 8), True, normal(2, 8, 4, 4))
    assert not calls


@pytest.mark.parametrize("inputs", [3, 8])
def test_before_a_batch_norm_the_kernel_convolves_alone(inputs, calls):
    block, x = make_block(inputs, 8, "batch"), normal(2, inputs, 8, 8).requires_grad_()
    outputs = [block(x, fused) for fused in (True, False)]
    fused, plain = (torch.autograd.grad(y, (x, *block.parameters()), normal(*y.shape)) for y in outputs)
    torch.testing.assert_close((outputs[0], fused), (outputs[1], plain), atol=1e-3, rtol=1e-3)
    assert len(calls) == 2
