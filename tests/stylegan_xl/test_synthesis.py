"""The fused layers against the textbook formulation."""

import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional as F

import stylegan_xl
from scripts.textbook import generator as textbook
from stylegan_xl.window import window
from tests.stylegan_xl.ops.cases import assert_close, random_case

LAYOUTS = {"3×3": {}, "radial with a wide margin": {"kernel": 1, "margin": 10, "layers": 5}}
CUT = 1


@pytest.fixture(params=LAYOUTS.values(), ids=LAYOUTS)
def generator(request):
    return stylegan_xl.create("compact", channels=5, resolution=16, **request.param)


def latents(generator):
    source = torch.Generator().manual_seed(0)
    ws = torch.randn(2, generator.num_ws, generator.w_dim, generator=source).to(next(generator.parameters()))
    return ws.requires_grad_(), generator.to_f(ws, CUT).detach().requires_grad_()


def image_and_gradients(from_f, generator, ws, f):
    weights = [p for layer in generator.synthesis.layers[CUT:] for p in layer.parameters() if p.requires_grad]
    image = from_f(generator, ws, f, CUT)
    return [image, *torch.autograd.grad(image.sin().sum(), [ws, f, *weights])]


def ours_and_textbook(generator):
    inputs = generator, *latents(generator)
    return [image_and_gradients(from_f, *inputs) for from_f in (type(generator).from_f, textbook.from_f)]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-7), (torch.float32, 2e-3)], ids=str)
def test_gradients_reach_latents_and_weights(generator, dtype, tolerance):
    assert_close(*ours_and_textbook(generator.to(dtype).requires_grad_()), tolerance)


def test_a_changed_weight_is_noticed(generator):
    before, _ = ours_and_textbook(generator.double())
    generator.synthesis.layers[CUT].weight.data[:, 0] *= 3  # leaves the version counter alone
    after, expected = ours_and_textbook(generator)
    assert not torch.allclose(before[0], after[0])
    assert_close(after, expected, 1e-7)


def test_autocast(generator):
    inputs = type(generator).from_f, generator, *latents(generator)
    exact = image_and_gradients(*inputs)
    with torch.autocast("cpu", torch.bfloat16):
        assert generator.to_f(inputs[2], CUT).dtype == torch.bfloat16
        rounded = image_and_gradients(*inputs)
    for got, expected, tolerance in zip(rounded, exact, (0.03, 0.15, 0.15), strict=True):
        assert got.dtype == torch.float32
        assert (got - expected).norm() < tolerance * expected.norm()


def test_the_unused_margin_is_skipped():
    """The last filtered layer reads 5 pixels around the image, and the one before it 10."""
    generator = stylegan_xl.create("cifar10", channels=2)
    sources = [part.source for part in generator.synthesis._windows_before(len(generator.layer_names))]
    assert sources[-3:] == [slice(0, 52), slice(5, 47), slice(0, 32)]


@pytest.mark.parametrize("seed", range(40))
def test_a_window_equals_a_crop_of_the_whole(seed):
    choose, source = random.Random(seed), torch.Generator().manual_seed(seed)
    resampling = replace(random_case(seed).resampling, clamp=None)
    spec = SimpleNamespace(in_size=48, kernel=choose.choice([1, 3]))
    x, weight = (torch.randn(1, 1, n, n, generator=source).double() for n in (spec.in_size, spec.kernel))
    whole = textbook.filtered_lrelu(F.conv2d(x, weight, padding=spec.kernel - 1), resampling)

    wanted = slice(*sorted(choose.sample(range(min(whole.shape[2:]) + 1), 2)))
    needed, padding, moved = window(spec, resampling, wanted)
    part = stylegan_xl.ops.filtered_lrelu(F.conv2d(x[..., needed, needed], weight, padding=padding), moved)
    torch.testing.assert_close(part, whole[..., wanted, wanted])


def test_the_floor_runs_each_convolution_both_ways(generator):
    run = textbook.bare_convolutions(generator, CUT, 2)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run()
    counts = {event.key: event.count for event in profile.key_averages()}
    assert (
        counts["aten::convolution"]
        == counts["aten::convolution_backward"]
        == len(generator.layer_names) - CUT
    )
