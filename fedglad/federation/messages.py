"""All that crosses between clients and the server, or is kept by either: tensors plus JSON."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from fedglad.errors import InputError
from fedglad.files import check_format
from stylegan_xl.storage import atomic_path

FORMAT = 1

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Record:
    parts: dict[str, Tensors] = field(default_factory=dict)
    """Named groups of tensors, such as "weights"."""
    values: dict[str, Any] = field(default_factory=dict)

    def __or__(self, other: "Record") -> "Record":
        return Record(self.parts | other.parts, self.values | other.values)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for part in self.parts.values() for tensor in part.values())

    def save(self, path: Path) -> None:
        flat = {
            f"{part}/{name}": tensor.contiguous()
            for part, tensors in self.parts.items()
            for name, tensor in tensors.items()
        }
        header = json.dumps({"format": FORMAT, "values": self.values})
        with atomic_path(path) as scratch:
            try:
                safetensors.torch.save_file(flat, scratch, metadata={"fedglad": header})
            except safetensors.SafetensorError as error:
                raise OSError(f"Cannot write {path}: {error}") from error

    @staticmethod
    def load(path: Path, device: torch.device | str = "cpu") -> "Record":
        parts: dict[str, Tensors] = {}
        try:
            with safetensors.safe_open(path, framework="pt") as file:
                header = json.loads(file.metadata()["fedglad"])
                for key in file.keys():  # noqa: SIM118 (not a dict)
                    part, _, name = key.rpartition("/")
                    parts.setdefault(part, {})[name] = file.get_tensor(key).to(device)
            version, values = header["format"], header["values"]
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError):
            raise InputError(
                f"{path} is damaged or is not a checkpoint. Restore it, or repeat the run."
            ) from None
        check_format(path, version, FORMAT)
        return Record(parts, values)


@dataclass(frozen=True)
class Exchange:
    """One question to the clients in a round."""

    name: str
    uploads: frozenset[str]
    """The parts that an answer may hold, of: weights, images, latents, targets, generator."""


@dataclass(frozen=True)
class Request:
    round: int
    """Counted from 1."""
    exchange: Exchange
    content: Record


@dataclass(frozen=True)
class Upload:
    client: int
    examples: int
    """The client's size, which is its weight in every average."""
    content: Record
