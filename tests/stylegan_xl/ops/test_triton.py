"""What can be checked without a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

triton = pytest.importorskip("triton")


def test_in_the_interpreter():
    """Triton chooses its interpreter on import, hence the second process."""
    tests = Path(__file__).with_name("test_filtered_lrelu.py")
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", "triton", tests],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("name", ["forward", "backward"])
@pytest.mark.parametrize(("capability", "dtype", "precision"), [(80, "fp32", "tf32x3"), (90, "bf16", "tf32")])
def test_compiles(name, capability, dtype, precision, tmp_path, monkeypatch):
    from triton.backends.compiler import GPUTarget

    from stylegan_xl.ops import triton_programs

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    program = getattr(triton_programs, name)
    types = {
        **dict.fromkeys(["x", "y", "grad_x", "grad_y"], f"*{dtype}"),
        **dict.fromkeys(["x_grid", "y_grid"], "*i32"),
        **dict.fromkeys(["slope", "clamp"], "fp32"),
        "PRECISION": "constexpr",
    }
    signature = {argument: types.get(argument, "*fp32") for argument in program.arg_names}
    source = triton.compiler.ASTSource(program, signature, {"PRECISION": precision})
    compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32), options={"num_stages": 1})
    assert f".target sm_{capability}" in compiled.asm["ptx"]
    assert compiled.metadata.shared <= 48 * 1024  # what every CUDA device offers
