"""Tensors plus JSON: the form of every message and checkpoint."""

import hashlib
import json
import re
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from fedglad.core.errors import InputError
from fedglad.core.files import atomic_path, check_format
from fedglad.core.interrupts import interrupts_deferred

FORMAT = 1
MAPPING_LOCKS_FILES = sys.platform == "win32"
MAX_HEADER_BYTES = 32 << 20

Tensors = dict[str, Tensor]
Forms = Mapping[str, tuple[torch.dtype, tuple[int, ...]]]
"""Each tensor's type and shape."""


def forms(tensors: Tensors) -> Forms:
    return {name: (tensor.dtype, tuple(tensor.shape)) for name, tensor in tensors.items()}


class DamagedRecord(InputError):
    """A file or a message is not a record, or not the one that was written."""


@dataclass(frozen=True)
class Record:
    """It is stored and sent as safetensors with a checksum, so reading one never runs code."""

    parts: dict[str, Tensors] = field(default_factory=dict)
    """Named sets of tensors, such as "weights"."""
    values: dict[str, Any] = field(default_factory=dict)

    def __or__(self, other: "Record") -> "Record":
        return Record(self.parts | other.parts, self.values | other.values)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for part in self.parts.values() for tensor in part.values())

    def to(self, device: torch.device | str) -> "Record":
        return self._map(lambda tensor: tensor.to(device))

    def dense(self) -> "Record":
        """Laid out as it would be after storage. A tensor's strides can decide the order of a sum."""
        return self._map(lambda tensor: tensor.detach().contiguous())

    def under(self, name: str) -> "Record":
        """This record as a section that can be joined to others."""
        return Record({f"{name}/{part}": x for part, x in self.parts.items()}, {name: self.values})

    def section(self, name: str) -> "Record":
        """What `under` put there."""
        prefix = f"{name}/"
        parts = {part.removeprefix(prefix): x for part, x in self.parts.items() if part.startswith(prefix)}
        return Record(parts, self.values[name])

    def digest(self) -> str:
        digest = hashlib.sha256()
        for piece in _pieces(self._layout(), self.values, self._flat()):
            digest.update(piece)
        return digest.hexdigest()

    def save(self, path: Path) -> None:
        flat = self._flat()
        with atomic_path(path) as scratch:
            try:
                safetensors.torch.save_file(flat, scratch, metadata=self._metadata(flat))
            except safetensors.SafetensorError as error:
                number = re.search(r"(?:os error|code:) (\d+)", str(error))  # it has no errno of its own
                raise OSError(number and int(number[1]), f"Cannot write: {error}", str(path)) from error

    def encode(self) -> bytes:
        flat = self._flat()
        return safetensors.torch.save(flat, metadata=self._metadata(flat))

    @staticmethod
    def load(path: Path, device: torch.device | str = "cpu") -> "Record":
        """On a CPU the tensors stay mapped from the file, unless that would keep it from being deleted."""
        damaged = f"{path} is damaged or is not a checkpoint. Restore it, or repeat the run."
        with _reading(damaged), interrupts_deferred(), safetensors.safe_open(path, framework="pt") as file:
            flat = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 (not a dict)
            record = _assemble(path, file.metadata(), flat)
        return (record._map(Tensor.clone) if MAPPING_LOCKS_FILES else record).to(device)

    @staticmethod
    def decode(message: bytes) -> "Record":
        with _reading("The message is damaged, or is not one of fedglad's."):
            if (length := int.from_bytes(message[:8], "little")) > MAX_HEADER_BYTES:
                raise ValueError
            metadata = json.loads(message[8 : 8 + length])["__metadata__"]
            return _assemble(Path("The message"), metadata, safetensors.torch.load(message))

    def _map(self, change: Callable[[Tensor], Tensor]) -> "Record":
        parts = {
            part: {name: change(x) for name, x in tensors.items()} for part, tensors in self.parts.items()
        }
        return Record(parts, self.values)

    def _layout(self) -> dict[str, list[str]]:
        """safetensors keeps neither order nor empty parts."""
        return {part: list(tensors) for part, tensors in self.parts.items()}

    def _flat(self) -> Tensors:
        flat, storages = {}, set()
        for part, tensors in self.parts.items():
            for name, tensor in tensors.items():
                dense = tensor.detach().cpu().contiguous()
                storage = dense.untyped_storage().data_ptr()
                flat[f"{part}/{name}"] = dense.clone() if storage in storages else dense  # or it is refused
                storages.add(storage)
        return flat

    def _metadata(self, flat: Tensors) -> dict[str, str]:
        layout = self._layout()
        header = {"format": FORMAT, "values": self.values, "parts": layout}
        return {"fedglad": json.dumps(header | {"crc32": _checksum(layout, self.values, flat)})}


def _assemble(source: Path, metadata: dict[str, str], flat: Tensors) -> Record:
    header = json.loads(metadata["fedglad"])
    if header["format"] != FORMAT:
        check_format(source, header["format"], FORMAT)
    layout, values = header["parts"], header["values"]
    ordered = {(key := f"{part}/{name}"): flat.pop(key) for part, names in layout.items() for name in names}
    if flat or not isinstance(values, dict) or header["crc32"] != _checksum(layout, values, ordered):
        raise ValueError
    return Record(
        {part: {n: ordered[f"{part}/{n}"] for n in names} for part, names in layout.items()}, values
    )


@contextmanager
def _reading(complaint: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (safetensors.SafetensorError, AttributeError, LookupError, RuntimeError, TypeError, ValueError):
        raise DamagedRecord(complaint) from None


def _checksum(layout: dict[str, list[str]], values: dict[str, Any], flat: Tensors) -> int:
    checksum = 0
    for piece in _pieces(layout, values, flat):
        checksum = zlib.crc32(piece, checksum)
    return checksum


def _pieces(layout: dict[str, list[str]], values: dict[str, Any], flat: Tensors) -> Iterator[Any]:
    """A record's whole content, as buffers."""
    forms = [(str(tensor.dtype), *tensor.shape) for tensor in flat.values()]
    yield json.dumps([layout, values, forms]).encode()
    for tensor in flat.values():
        if tensor.numel():
            yield tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()
