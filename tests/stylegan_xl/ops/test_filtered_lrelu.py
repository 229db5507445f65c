"""What every back end must compute. test_triton.py runs this file again in Triton's interpreter."""

import copy
import json
import math
from dataclasses import replace

import pytest
import safetensors
import torch

from stylegan_xl.errors import ConfigurationError
from stylegan_xl.ops import Resampling, backend_name, filtered_lrelu
from tests.stylegan_xl.ops.cases import INTERPRETING, Case, assert_close, needs_compiler, random_case

TARGETS = [("torch", "cpu"), pytest.param(("native", "cpu"), marks=needs_compiler)]
if torch.cuda.is_available():
    TARGETS += [("torch", "cuda"), ("triton", "cuda")]
if INTERPRETING:
    TARGETS = [("triton", "cpu")]

# The interpreter takes half a second for each tile of each channel.
SMALL = {"batch": 1, "channels": 2, "largest": 4} if INTERPRETING else {}
INTERPRETED_CASES = ["clamp_radial", "asymmetric_sep", "up4_down2_pad-6_-9_sep", "up8_down2_pad-36_-43_sep"]


@pytest.fixture(params=TARGETS, ids="-".join)
def device(request, monkeypatch):
    backend, device = request.param
    monkeypatch.setenv("STYLEGAN_XL_BACKEND", backend)
    assert backend_name(device) == backend
    return device


def test_golden_values_and_gradients(shared, device):
    with safetensors.safe_open(shared / "golden/stylegan-xl/ops.safetensors", "pt") as file:
        cases = json.loads(file.metadata()["cases"])
        tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    assert len(cases) == 14
    for name in INTERPRETED_CASES if INTERPRETING else cases:
        settings = cases[name]
        filters = (tensors.get(f"{name}.{side}_filter") for side in ("up", "down"))
        resampling = Resampling(*filters, **settings | {"padding": tuple(settings["padding"])})
        x, bias, cotangent, *expected = (
            tensors[f"{name}.{key}"] for key in ("x", "bias", "cotangent", "y", "grad_x", "grad_bias")
        )
        if INTERPRETING:  # one plane, which leaves out the bias's sum over the batch
            x, cotangent, *expected = (maps[:1, :1] for maps in (x, cotangent, *expected[:2]))
            bias = bias[:1]
        got = Case(resampling, [x, bias], cotangent).solve(device=device)
        assert_close(got[: len(expected)], expected, 1e-5)


@pytest.mark.parametrize("seed", range(3 if INTERPRETING else 60))
def test_random_problems(device, seed):
    case = random_case(seed, **SMALL)
    assert_close(case.solve(device=device), case.expected(), 5e-5)


def test_half_precision(device):
    dtype = torch.float16 if backend_name(device) == "triton" else torch.bfloat16
    case = random_case(1, **SMALL)
    linear = replace(case.resampling, slope=1, clamp=None)  # no kink for rounding to cross
    case = Case(linear, [tensor.to(dtype) for tensor in case.inputs], case.cotangent.to(dtype))
    got = case.solve(device=device)
    assert {tensor.dtype for tensor in got} == {dtype}
    assert_close(got, case.expected(), 4 * torch.finfo(dtype).eps)


def test_by_hand(device):
    """Each sample is doubled along both axes, activated, and averaged back."""
    box = torch.tensor([0.5, 0.5])
    resampling = Resampling(box, box, 2, 2, (1, 0, 1, 0), gain=2, slope=0.25, clamp=5)
    x = torch.tensor([[[[-4.0, 1, 3]]]])
    y, grad_x = Case(resampling, [x], torch.ones_like(x)).solve(device=device)
    assert y.flatten().tolist() == [-2, 2, 5]
    assert grad_x.flatten().tolist() == [0.5, 2, 0]


def test_nan_stays_in_its_sample_and_is_not_hidden_by_the_clamp(device):
    box = torch.ones(3) / 3
    resampling = Resampling(box, box, 2, 2, (2, 2, 2, 2), 1, 0.2, 0.1)
    x = torch.ones(2, 1, 9, 9, device=device)
    x[0, 0, 4:, 4:] = math.nan
    spoiled, clean = filtered_lrelu(x, resampling)
    assert spoiled[0, 6, 6].isnan()
    assert clean.isfinite().all()


def test_empty_batch(device):
    resampling, (x, bias, scale, out_scale), cotangent = random_case(0, **SMALL)
    y, _, grad_bias, *_ = Case(resampling, [x[:0], bias, scale[:0], out_scale[:0]], cotangent[:0]).solve(
        device=device
    )
    assert y.shape == cotangent[:0].shape
    assert not grad_bias.any()


def test_plans_survive_inference_mode_and_copying(device):
    case = random_case(2, **SMALL)
    with torch.inference_mode():
        filtered_lrelu(case.inputs[0].to(device), case.resampling)
    for resampling in (case.resampling, copy.deepcopy(case.resampling)):
        assert_close(case._replace(resampling=resampling).solve(device=device), case.expected(), 5e-5)


def test_float64_has_second_derivatives():
    resampling, inputs, _ = random_case(3, batch=1, channels=2, largest=4)
    inputs = [tensor.double().requires_grad_() for tensor in inputs]
    assert torch.autograd.gradgradcheck(
        lambda x, *factors: filtered_lrelu(x, resampling, *factors).square().mean(),
        inputs,
        torch.tensor(1.0, dtype=torch.float64, requires_grad=True),
    )


def test_large_maps_are_split_and_joined(monkeypatch):
    monkeypatch.setenv("STYLEGAN_XL_BACKEND", "torch")
    monkeypatch.setattr("stylegan_xl.ops.portable._PIECE_ELEMENTS", 1)
    case = random_case(4, batch=2, channels=37)
    assert_close(case.solve(), case.expected(), 5e-5)


PLAIN = Resampling(torch.ones(4), None, 1, 1, (0, 0, 0, 0), 1, 0.2, None)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: filtered_lrelu(torch.ones(2, 5, 5), PLAIN), "N×C×H×W"),
        (lambda: filtered_lrelu(torch.ones(1, 2, 5, 5, dtype=torch.uint8), PLAIN), "floating point"),
        (lambda: filtered_lrelu(torch.ones(1, 2, 3, 5), PLAIN), "3×5 map is too small"),
        (lambda: filtered_lrelu(torch.ones(1, 2, 5, 5), PLAIN, torch.ones(3)), r"bias must be \[2\]"),
        (
            lambda: filtered_lrelu(torch.ones(1, 2, 5, 5), PLAIN, scale=torch.ones(2)),
            r"scale must be \[1, 2\]",
        ),
        (lambda: replace(PLAIN, up=0), "at least 1"),
        (lambda: replace(PLAIN, gain=-1), "gain > 0"),
        (lambda: replace(PLAIN, down_filter=torch.tensor([math.nan])), "finite taps"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(ConfigurationError, match=message):
        call()
