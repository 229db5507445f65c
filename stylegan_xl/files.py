"""Generator files. Ours are safetensors, whose header holds a version, the architecture and a provenance."""

import codecs
import os
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor

from fedglad_kernels.storage import as_path, atomic_path
from stylegan_xl.description import Architecture, first_fault
from stylegan_xl.errors import CheckpointError
from stylegan_xl.generator import Generator
from stylegan_xl.official import read_official
from stylegan_xl.pickle_trace import Malformed
from stylegan_xl.provenance import Provenance

FORMAT_VERSION = 1
HEADER_KEY = "stylegan_xl"
SUFFIX = ".safetensors"
STORED_TYPES = ("F16", "BF16", "F32", "F64")
MAX_FILE_BYTES = 16 * 2**30
MAX_HEADER_BYTES = 16 * 2**20


class _Versioned(BaseModel):
    format: int


class _Header(_Versioned):
    """Unknown keys are ignored, so that adding one needs no new version."""

    architecture: Architecture
    provenance: Provenance = Provenance(unknown=True)


def save(generator: Generator, path: str | os.PathLike[str]) -> None:
    """Write a generator to a .safetensors file, atomically and in float32."""
    path = as_path(path)
    if path.suffix.lower() != SUFFIX:
        raise CheckpointError(f"Generators are saved as safetensors. Give {path} the suffix {SUFFIX}.")
    tensors = {name: t.to("cpu", torch.float32).contiguous() for name, t in generator.state_dict().items()}
    header = _Header(
        format=FORMAT_VERSION, architecture=generator.architecture, provenance=generator.provenance
    )
    with atomic_path(path) as scratch:
        # Unlike save_file, this reports a full disk or a forbidden folder as an OSError.
        scratch.write_bytes(safetensors.torch.save(tensors, {HEADER_KEY: header.model_dump_json()}))


def read(path: Path) -> Generator:
    """Load a file of either format, which is told by its content."""
    try:
        if _is_pickle(path):
            (generator, tensors), provenance = read_official(path), Provenance(unknown=True)
        else:
            header, tensors = _read_safetensors(path)
            generator, provenance = Generator(header.architecture), header.provenance
        _check(tensors, generator.state_dict())
    except (Malformed, ValidationError) as error:
        fault = first_fault(error) if isinstance(error, ValidationError) else error
        raise CheckpointError(
            f"{path} cannot be loaded: {fault}. "
            f"Expected an official StyleGAN-XL .pkl, or a {SUFFIX} generator written by this package."
        ) from error
    generator.load_state_dict(tensors, assign=True)
    generator.provenance = provenance
    return generator


def _is_pickle(path: Path) -> bool:
    """True for a pickle, False for safetensors; anything else is refused for what it is."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise Malformed(f"it is larger than the limit of {MAX_FILE_BYTES // 2**30} GiB")
    with path.open("rb") as file:
        start = file.read(256)
    if start[4:9] == b"\0\0\0\0{":  # a header's length, then JSON
        return False
    if start.startswith((b"\x80\x03", b"\x80\x04", b"\x80\x05")):
        return True
    raise Malformed(_describe_foreign(start))


def _describe_foreign(start: bytes) -> str:
    if not start:
        return "it is empty"
    if start.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"<"):
        return "it is a web page, perhaps saved by a failed download"
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer, and `git lfs pull` fetches the file itself"
    if start.startswith((b"PK\x03\x04", b"\x1f\x8b")):
        return "it is an archive, which needs unpacking, or a torch.save file"
    if start.startswith(b"\x80\x02"):
        return "it is a pickle of protocol 2, as written by an old torch.save or for TensorFlow"
    return "it is neither a pickle nor safetensors"


def _read_safetensors(path: Path) -> tuple[_Header, dict[str, Tensor]]:
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            header = _header_in(file.metadata() or {})
            names = file.keys()
            if any(file.get_slice(name).get_dtype() not in STORED_TYPES for name in names):
                raise Malformed(f"its tensors are not all of the types {', '.join(STORED_TYPES)}")
        # Not mapped: the file may be replaced, and torch turns Ctrl-C into a ValueError while it maps.
        tensors = safetensors.torch.load(path.read_bytes())
    except safetensors.SafetensorError as error:
        raise Malformed("it is cut short or damaged") from error
    return header, {name: tensors.pop(name).to(torch.float32, copy=True) for name in names}


def _header_in(metadata: dict[str, str]) -> _Header:
    header = metadata.get(HEADER_KEY)
    if header is None:
        raise Malformed("it holds tensors, but no description of a generator")
    if len(header) > MAX_HEADER_BYTES:
        raise Malformed(f"its description is longer than the limit of {MAX_HEADER_BYTES // 2**20} MiB")
    version = _Versioned.model_validate_json(header).format
    if version != FORMAT_VERSION:
        raise Malformed(f"its format is version {version}, which needs a newer release of this package")
    return _Header.model_validate_json(header)


def _check(tensors: dict[str, Tensor], expected: dict[str, Tensor]) -> None:
    for name, wanted in expected.items():
        if name not in tensors:
            raise Malformed(f"it lacks the tensor {name}")
        if tensors[name].shape != wanted.shape:
            raise Malformed(f"{name} has shape {tuple(tensors[name].shape)}, not {tuple(wanted.shape)}")
        if not tensors[name].sum().isfinite():
            raise Malformed(f"{name} is not finite, as after training that diverged")
    if extra := tensors.keys() - expected.keys():
        raise Malformed(f"its architecture has no place for the tensor {min(extra)[:80]!r}")
