"""Files of plain tensors, in the formats of PyTorch, NumPy and safetensors. Reading one executes nothing."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from fedglad.core.errors import InputError
from fedglad.core.files import atomic_path
from fedglad.core.interrupts import interrupts_deferred
from fedglad.data.readers.pickles import load_torch
from fedglad.data.tree import open_zip

FILE_FORMATS = ("npz", "pt", "safetensors")


def save_tensors(path: Path, file_format: str, tensors: dict[str, Tensor]) -> None:
    with atomic_path(path) as scratch, scratch.open("wb") as file:
        if file_format == "npz":
            arrays: dict[str, Any] = {name: tensor.numpy() for name, tensor in tensors.items()}
            np.savez_compressed(file, **arrays)
        elif file_format == "pt":
            torch.save(tensors, file)
        else:
            file.write(safetensors.torch.save(tensors))


def save_tensor(path: Path, tensor: Tensor) -> None:
    with atomic_path(path) as scratch, scratch.open("wb") as file:
        torch.save(tensor.cpu().clone(memory_format=torch.contiguous_format), file)


def load_tensors(path: Path, file_format: str) -> dict[str, Tensor]:
    """The tensors in a file, by name. One that was saved bare is called "". Large ones may be mapped."""
    if file_format == "pt":
        content = load_torch(path)
        named = content if isinstance(content, dict) else {"": content}
        return {name: tensor.detach() for name, tensor in named.items() if isinstance(tensor, Tensor)}
    if zipfile.is_zipfile(path):
        open_zip(path).close()  # for its limit on expansion
    try:
        if file_format == "npz":
            with np.load(path, allow_pickle=False) as arrays:
                numeric = ((name, array) for name, array in arrays.items() if array.dtype.kind in "buif")
                return {name: torch.from_numpy(array) for name, array in numeric}
        with interrupts_deferred():
            return safetensors.torch.load_file(path)
    except MemoryError:
        raise
    except Exception:  # a damaged archive fails in many ways
        raise InputError(
            f"{path} is missing or damaged, or holds more than plain tensors. Restore it, or save it again."
        ) from None


def load_tensor(path: Path) -> Tensor:
    """A tensor that was saved bare, as GLaD saves them."""
    if (tensor := load_tensors(path, "pt").get("")) is None:
        raise InputError(f"{path} should hold one tensor, and holds something else. Save the tensor alone.")
    return tensor
