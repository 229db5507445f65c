"""The choices that depend on the machine: device, jobs and chunk size. The run's config.toml records them."""

import contextlib
import ctypes
import platform
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from fedglad.config.distill import DistillSettings
from fedglad.config.names import OBJECTIVES
from fedglad.core.compute import is_out_of_memory
from fedglad.core.errors import InputError, RunError

GB = 1e9
CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
CPU_CHUNK_BYTES = 48e6
"""Beyond this, a larger chunk is no quicker on a CPU."""
LARGEST_CHUNK = 256
SMALLEST_JOB_BYTES = 0.5 * GB
MEMORY_REMEDY = (
    "Lower --sg-batch first, then --jobs, --batch-train and --batch-real. "
    "--dry-run estimates what a run needs."
)


def choose_device(name: str) -> torch.device:
    """The device of this name, set up so that float32 means float32, and freed memory is used again."""
    name = name.strip().lower()
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if kind not in ("cpu", "cuda", "mps") or (name != kind and not (kind == "cuda" and index.isdecimal())):
        raise InputError(f"There is no device called {name!r}. Give --device auto, cpu, cuda, cuda:N or mps.")
    if kind == "cuda" and int(index or 0) >= (count := torch.cuda.device_count()):
        raise InputError(f"--device {name} is missing: PyTorch sees {count} CUDA devices. Use --device cpu.")
    if kind == "mps" and not torch.backends.mps.is_available():
        raise InputError("--device mps is not available: it needs macOS on Apple silicon. Use --device cpu.")
    if kind == "cuda":
        torch.backends.cudnn.allow_tf32 = False  # its convolutions would keep 10 of the mantissa's 23 bits
    if kind == "cpu":
        _keep_freed_memory()
    return torch.device(name)


def _keep_freed_memory() -> None:
    """glibc would return a step's activations to the system, and fault each page in at the next step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, arenas = -1, -3, -8  # as malloc.h numbers them
        ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)
        ctypes.CDLL(None).mallopt(arenas, 1)  # or each thread would keep freed memory of its own


def memory_budget(settings: DistillSettings, device: torch.device) -> float:
    """In bytes. It follows the machine's size and not its load, so that a command repeats exactly."""
    if settings.compute.memory is not None:
        return settings.compute.memory * GB
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory / 2
    total = psutil.virtual_memory().total
    with contextlib.suppress(OSError, ValueError):
        total = min(total, int(CONTAINER_LIMIT.read_text()))
    return total / 2


def peak_bytes(device: torch.device) -> float:
    """The most memory that this process has held on the device."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def choose_jobs(settings: DistillSettings, device: torch.device, image_bytes: float) -> int:
    if settings.compute.jobs is not None or device.type != "cpu":
        return settings.compute.jobs or 1
    chunk = 1 if settings.prior.sg_batch == "auto" else settings.prior.sg_batch
    affordable = memory_budget(settings, device) // (SMALLEST_JOB_BYTES + chunk * image_bytes)
    return max(min(torch.get_num_threads(), int(affordable)), 1)


def choose_chunk(settings: DistillSettings, device: torch.device, image_bytes: float, jobs: int) -> int:
    if settings.prior.sg_batch != "auto":
        return settings.prior.sg_batch
    wanted: float = LARGEST_CHUNK
    # A chunk that holds a whole term of the loss, which is a class or the set, saves the first rendering.
    if device.type == "cpu" and not (objective := OBJECTIVES.load(settings.fitting.objective)).federated:
        term = 1 if objective.by_cluster else settings.synthesis.ipc or 1
        wanted = max(CPU_CHUNK_BYTES / image_bytes, term)
    # Half of the budget is left to the latents, the networks and the data.
    return max(int(min(wanted, LARGEST_CHUNK, memory_budget(settings, device) / 2 / jobs / image_bytes)), 1)


@contextlib.contextmanager
def explaining_memory(remedy: str = MEMORY_REMEDY) -> Iterator[None]:
    """Turn running out of memory into an error that names what to lower."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise RunError(f"Out of memory. {remedy}") from error
