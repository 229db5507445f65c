import platform
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import stylegan_xl
from scripts.textbook import generator as textbook
from stylegan_xl.errors import BackendError
from stylegan_xl.ops import Resampling, filtered_lrelu
from tests.stylegan_xl.ops.cases import assert_close, needs_compiler, random_case

pytestmark = needs_compiler


@pytest.fixture(autouse=True)
def native(monkeypatch):
    monkeypatch.setenv("STYLEGAN_XL_BACKEND", "native")


def test_results_do_not_depend_on_threads(monkeypatch):
    case = random_case(5, batch=3, channels=37)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    alone = case.solve()
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    with ThreadPoolExecutor(3) as pool:
        for threaded in pool.map(lambda _: case.solve(), range(6)):
            assert all(map(torch.equal, threaded, alone))


def narrow(channels=19, **overrides):
    """A frozen generator that reaches the clamp, and how to get its images and gradients from a cut."""
    generator = stylegan_xl.create("compact", resolution=16, channels=channels, w_dim=8, **overrides)
    random = torch.Generator().manual_seed(0)
    for layer in generator.synthesis.layers:
        layer.bias.normal_(generator=random)
    ws = torch.randn(3, generator.num_ws, generator.w_dim, generator=random)

    def solve(from_f, cut, dtype=torch.float32):
        f = torch.randn(3, *generator.f_shape(cut), generator=random.manual_seed(1))
        f[0] *= 300
        leaves = [tensor.to(dtype).detach().requires_grad_() for tensor in (ws, f)]
        images = from_f(generator.to(dtype), *leaves, cut)
        cotangent = torch.randn(images.shape, generator=random).to(dtype)
        return [*images.detach(), *torch.autograd.grad(images, leaves, cotangent)]

    return solve


@pytest.mark.parametrize("cut", [0, 2, -1])
@pytest.mark.parametrize(
    "overrides",
    [{}, {"channels": 64, "img_channels": 1}, {"channels": 2, "margin": 13}, {"channel_base": 150}],
)
def test_narrow_frozen_layers_run_as_one_chain(monkeypatch, overrides, cut):
    monkeypatch.delattr("stylegan_xl.synthesis.convolve")
    solve, cut = narrow(**overrides), cut % 4
    got = solve(stylegan_xl.Generator.from_f, cut)
    expected = solve(textbook.from_f, cut, torch.float64)
    assert_close(got[:3], expected[:3], 2e-5)
    assert_close(got[3:], expected[3:], 2e-3)


def test_a_chain_does_not_depend_on_threads(monkeypatch):
    solve = narrow()
    alone = solve(stylegan_xl.Generator.from_f, 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    assert all(map(torch.equal, solve(stylegan_xl.Generator.from_f, 1), alone))


def test_bfloat16_is_rounded_once():
    _, (x, *factors), _ = random_case(1, channels=37)
    resampling = Resampling(torch.tensor([0.3, 0.7]), None, 2, 1, (1, 1, 1, 1), 1, 0.2, None)
    x = x.bfloat16()
    exact = filtered_lrelu(x.float(), resampling, *factors)
    assert torch.equal(filtered_lrelu(x, resampling, *factors), exact.bfloat16())


def test_second_derivatives_are_refused():
    resampling, (x, *_), _ = random_case(0)
    y = filtered_lrelu(x.requires_grad_(), resampling)
    with pytest.raises(BackendError, match="STYLEGAN_XL_BACKEND=torch"):
        torch.autograd.grad(y.sum(), x, create_graph=True)


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("c++"), reason="needs c++ on x86")
@pytest.mark.parametrize("flag", ["-mno-avx512f", "-mno-avx2"], ids=["8 lanes", "4 lanes"])
def test_narrower_vectors(monkeypatch, flag):
    monkeypatch.setenv("CXX", f"c++ {flag}")
    for case in map(random_case, range(20)):
        assert_close(case.solve(), case.expected(), 5e-5)
    solve = narrow()
    assert_close(solve(stylegan_xl.Generator.from_f, 1), solve(textbook.from_f, 1, torch.float64), 2e-3)
