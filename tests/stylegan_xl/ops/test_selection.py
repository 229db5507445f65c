import pytest
import torch

from fedglad_kernels import selection
from stylegan_xl.errors import BackendError
from stylegan_xl.ops import backend_name, gpu
from stylegan_xl.ops.native import SOURCE, NativeKernel, native_library
from tests.stylegan_xl.ops.cases import assert_close, needs_compiler, random_case


@pytest.fixture(autouse=True)
def fresh_start(monkeypatch):
    monkeypatch.delenv("STYLEGAN_XL_BACKEND", raising=False)
    monkeypatch.setattr(selection, "_first_failures", {})
    yield
    gpu._attempt.cache_clear()


@pytest.fixture
def no_compiler(monkeypatch, tmp_path):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))


@needs_compiler
def test_defaults(caplog):
    assert [backend_name(device) for device in ("cpu", "mps")] == ["native", "torch"]
    assert not caplog.records


def test_without_a_compiler_pytorch_does_the_job_with_one_notice(no_compiler, caplog):
    case = random_case(0)
    assert backend_name("cpu") == "torch"
    assert_close(case.solve(), case.expected(), 5e-5)
    (notice,) = caplog.records
    assert notice.name == "fedglad_kernels"
    assert "Install g++" in notice.message


def test_choosing_pytorch_is_silent(no_compiler, monkeypatch, caplog):
    monkeypatch.setenv("STYLEGAN_XL_BACKEND", "torch")
    assert backend_name("cpu") == "torch"
    assert native_library(SOURCE) is None
    assert not caplog.records


@pytest.mark.parametrize(
    ("name", "device", "message"),
    [
        ("native", "cpu", r"No C\+\+ compiler"),
        ("native", "cuda", "runs on the CPU"),
        ("triton", "cpu", "needs a CUDA device"),
        ("fast", "cpu", "Use torch, native, triton"),
    ],
)
def test_forcing_what_cannot_run_is_an_error(no_compiler, monkeypatch, name, device, message):
    monkeypatch.setenv("STYLEGAN_XL_BACKEND", name)
    with pytest.raises(BackendError, match=message):
        backend_name(device)


@pytest.mark.parametrize(
    ("check", "message"), [(lambda *_: False, "results differ"), (lambda *_: 1 / 0, "ZeroDivisionError")]
)
def test_triton_falls_back_if_its_check_fails(monkeypatch, caplog, check, message):
    pytest.importorskip("triton")
    monkeypatch.setattr(gpu, "_agrees", check)
    assert [backend_name("cuda"), backend_name("cuda:1")] == ["torch", "torch"]
    (notice,) = caplog.records
    assert message in notice.message


@needs_compiler
@pytest.mark.parametrize("spoiled", [None, "y", "grad_x", "sums"])
def test_the_check_notices_each_wrong_result(spoiled):
    def spoil(name, tensor):
        return tensor * 1.05 if name == spoiled else tensor

    class Suspect(NativeKernel):
        def forward(self, x, steps):
            y, kept = super().forward(x.contiguous(memory_format=self.layout), steps)
            return spoil("y", y), kept

        def backward(self, grad_y, *arguments):
            grad_x, (sums,) = super().backward(grad_y.contiguous(memory_format=self.layout), *arguments)
            return spoil("grad_x", grad_x), [spoil("sums", sums)]

    with torch.inference_mode():
        agrees = gpu._agrees(Suspect(native_library(SOURCE)), torch.device("cpu"), torch.float32)
    assert agrees == (spoiled is None)
