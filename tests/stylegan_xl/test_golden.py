"""Official checkpoints against the values that the authors' implementation computed from them."""

import json

import pytest
import safetensors
import safetensors.torch
import torch

import stylegan_xl
from stylegan_xl.errors import BackendError
from stylegan_xl.ops import backend_name

NAMES = ["stem16_cond", "superres32_cond", "radial32_cond", "plain32_uncond"]


@pytest.fixture(params=NAMES)
def stem(request, shared):
    return shared / "golden" / "stylegan-xl" / request.param


@pytest.fixture
def generator(stem):
    return stylegan_xl.load(stem.with_suffix(".pkl"))


@pytest.fixture
def golden(stem):
    return safetensors.torch.load_file(stem.with_suffix(".safetensors"))


@pytest.fixture(params=["torch", "native"])
def backend(request, monkeypatch):
    monkeypatch.setenv("STYLEGAN_XL_BACKEND", request.param)
    try:
        backend_name(torch.device("cpu"))
    except BackendError as error:
        pytest.skip(str(error))


def assert_close(got, expected, tolerance=1e-4):
    assert got.shape == expected.shape
    assert (got - expected).abs().max() <= tolerance * expected.abs().max()


def assert_gradient_close(got, expected):
    if got.dtype == torch.float64:
        assert_close(got, expected, 1e-3)
    else:  # rounding can move an activation across the kink
        assert (got - expected).norm() <= 1e-2 * expected.norm()


def test_attributes(generator, stem):
    with safetensors.safe_open(stem.with_suffix(".safetensors"), "pt") as file:
        header = file.metadata()
    for name in ("layer_names", "num_ws", "z_dim", "c_dim", "w_dim", "img_resolution"):
        assert getattr(generator, name) == json.loads(header[name])
    assert not generator.training
    assert not any(parameter.requires_grad for parameter in generator.parameters())


def test_mapping(generator, golden):
    inputs = golden["z"], golden.get("class_ids")
    assert_close(generator.mapping(*inputs), golden["ws"])
    assert_close(generator.mapping(*inputs, truncation_psi=0.7), golden["ws_psi07"])
    assert_close(generator.mapping(*inputs, 0.7, truncation_cutoff=3), golden["ws_psi07_cutoff3"])


def test_images(generator, golden, backend):
    assert_close(generator.synthesis(golden["ws"]), golden["image"])
    assert_close(generator(golden["z"], golden.get("class_ids"), 0.7), golden["image_psi07"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_gradient_to_w(generator, golden, backend, dtype):
    ws = golden["ws_plus"].to(dtype).requires_grad_()
    image = generator.to(dtype).synthesis(ws)
    (image * golden["cotangent"]).sum().backward()
    assert_close(image, golden["image_plus"])
    assert_gradient_close(ws.grad, golden["grad_ws_plus"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_cuts(generator, golden, backend, dtype):
    generator.to(dtype)
    ws = golden["ws_plus"].to(dtype).requires_grad_()
    for cut in golden["cuts"].tolist():
        assert_close(generator.to_f(ws.detach(), cut), golden[f"cut{cut}.f"])
        f = golden[f"cut{cut}.f_perturbed"].to(dtype).requires_grad_()
        image = generator.from_f(ws, f, cut)
        grad_ws, grad_f = torch.autograd.grad((image * golden["cotangent"]).sum(), (ws, f))
        assert_close(image, golden[f"cut{cut}.image"])
        assert_gradient_close(grad_ws, golden[f"cut{cut}.grad_ws"])
        assert_gradient_close(grad_f, golden[f"cut{cut}.grad_f"])
