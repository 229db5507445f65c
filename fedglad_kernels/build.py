"""Compiles C++ kernels on first use and caches them.

The cache needs no lock file, so none can go stale: a library is built in a private folder and renamed
into place. Its name ends in its own checksum, because loading a damaged library can kill the process.
"""

import ctypes
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import ninja

from fedglad_kernels.selection import KernelError, load_or_fall_back
from fedglad_kernels.storage import atomic_path, cache_folder

_FLAGS = ("-std=c++17", "-O2", "-fPIC", "-pthread", "-ffp-contract=fast", "-fno-math-errno")
_LOCAL_INCLUDE = re.compile(rb'^#include "([\w.-]+)"', re.MULTILINE)
_TIMEOUT_SECONDS = 600

_lock = threading.Lock()
_outcomes: dict[tuple[object, ...], ctypes.CDLL | str] = {}  # a library, or why there is none


def native_library(source: Path) -> ctypes.CDLL | None:
    """Like `load_library`, but None where STYLEGAN_XL_BACKEND or a failed build leaves the job to PyTorch."""
    return load_or_fall_back("native", lambda: load_library(source))


def load_library(source: Path) -> ctypes.CDLL:
    """The library compiled from `source`, which may include "simd.h" and headers beside itself."""
    key = (source, *map(os.environ.get, ("CXX", "PATH")))
    if key not in _outcomes:
        with _lock:
            if key not in _outcomes:
                _outcomes[key] = _attempt(source)
    outcome = _outcomes[key]
    if isinstance(outcome, str):
        raise KernelError(outcome)
    return outcome


def _attempt(source: Path) -> ctypes.CDLL | str:
    try:
        return _load_or_build(source)
    except KernelError as error:
        return str(error)
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        return f"{source.name} could not be built and loaded ({error}). Check CXX and TMPDIR."


def _load_or_build(source: Path) -> ctypes.CDLL:
    command = _compile_command()
    files = _with_headers(source)
    # The predefined macros name the compiler's version and every CPU feature that it will use.
    macros = sorted(_run([*command, "-dM", "-E", "-x", "c++", os.devnull]).splitlines())
    prefix = f"{source.stem}-{_checksum(repr((files, command, macros)).encode())}"
    cache = cache_folder("kernels")

    with suppress(OSError):
        for cached in cache.glob(f"{prefix}-*.so"):
            if cached.stem.endswith(_checksum(cached.read_bytes())):
                return ctypes.CDLL(str(cached))

    with tempfile.TemporaryDirectory(prefix="fedglad-kernel-") as folder:
        built = _build(Path(folder), source.name, files, command)
        cached = cache / f"{prefix}-{_checksum(built.read_bytes())}.so"
        try:
            with atomic_path(cached) as scratch:
                shutil.copyfile(built, scratch)
            return ctypes.CDLL(str(cached))
        except OSError:  # a cache that is full or read-only costs only a build per process
            return ctypes.CDLL(str(built))


def _compile_command() -> list[str]:
    """CXXFLAGS is ignored, because conda sets it to a CPU without AVX. CXX may carry flags."""
    chosen = shlex.split(os.environ.get("CXX", ""))
    for program, *arguments in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if path := shutil.which(program):
            this_cpu = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
            return [str(Path(path).absolute()), *arguments, *_FLAGS, this_cpu]
    raise KernelError("No C++ compiler was found. Install g++ or clang++, or name one in CXX.")


def _with_headers(source: Path) -> dict[str, bytes]:
    """The content of `source` and of every header that it reaches by quoted includes, by name."""
    files: dict[str, bytes] = {}
    pending = {source.name}
    while pending:
        name = min(pending)
        beside = source.with_name(name)
        files[name] = (beside if beside.exists() else Path(__file__).with_name(name)).read_bytes()
        pending |= {header.decode() for header in _LOCAL_INCLUDE.findall(files[name])}
        pending -= files.keys()
    return files


def _build(folder: Path, main: str, files: dict[str, bytes], command: list[str]) -> Path:
    """Compile copies of the very bytes that the cache key describes."""
    for name, content in files.items():
        (folder / name).write_bytes(content)
    line = shlex.join([*command, "-shared", main, "-o", "kernel.so", "-ldl"]).replace("$", "$$")
    (folder / "build.ninja").write_text(f"rule compile\n  command = {line}\nbuild kernel.so: compile\n")
    _run([shutil.which("ninja", path=ninja.BIN_DIR) or "ninja", "--quiet", "-C", str(folder)])
    return folder / "kernel.so"


def _run(command: list[str]) -> str:
    result = subprocess.run(
        command, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT_SECONDS
    )
    if result.returncode:
        lines = (result.stdout + result.stderr).splitlines()
        cause = next((line for line in lines if "error" in line), f"exit status {result.returncode}")
        raise KernelError(f"The C++ compiler failed ({cause}). Name a working g++ or clang++ in CXX.")
    return result.stdout


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
