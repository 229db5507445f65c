"""Reading pickles, PyTorch's among them, without running anything that they name."""

import io
import pickle
import re
import zipfile
from pathlib import Path
from typing import Any

import torch

from fedglad.core.errors import InputError
from fedglad.data.tree import open_zip

_BESIDE_TENSORS = [
    f"numpy.{core}.multiarray.{x}" for core in ("core", "_core") for x in ("scalar", "_reconstruct")
]
_BESIDE_TENSORS += ["numpy.dtype", "numpy.ndarray", "argparse.Namespace"]
"""What people save with their tensors: accuracies and options."""


class Placeholder:
    """Stands in for what a pickle names, and only keeps what it is given."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle._Unpickler):  # the C version allocates as large a memo as a file asks for
    def find_class(self, module: str, name: str) -> type[Placeholder]:
        return Placeholder


def unpickle(content: bytes) -> Any:
    return _Unpickler(io.BytesIO(content), encoding="bytes").load()


def load_torch(path: Path) -> Any:
    """What `torch.save` wrote. Large tensors may be mapped, and NumPy's values come as `Placeholder`."""
    if zipped := zipfile.is_zipfile(path):
        open_zip(path).close()  # for its limit on expansion
    try:
        with torch.serialization.safe_globals([(Placeholder, name) for name in _BESIDE_TENSORS]):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)
    except MemoryError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        if named := re.search(r"GLOBAL ([\w.]{1,100})", str(error)):
            raise InputError(
                f"{path} holds an object, {named[1]}, that cannot be loaded without running code. "
                'Save plain tensors: torch.save({"images": images, "labels": labels}, path).'
            ) from None
        raise InputError(
            f"{path} is missing or damaged, or not PyTorch's. Restore it, or save it again."
        ) from None
