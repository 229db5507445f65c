import platform
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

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
