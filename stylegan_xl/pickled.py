"""The numbers, tensors and modules in a traced pickle. Only what is asked for is decoded."""

import io
import math
from typing import Any

import numpy as np

from stylegan_xl.pickle_trace import Malformed, Placeholder, trace

STORAGE_MAGIC = 0x1950A86A20F9469CFC6C
STORAGE_TYPES = {"torch.HalfStorage": "<f2", "torch.FloatStorage": "<f4", "torch.DoubleStorage": "<f8"}
NUMBER_TYPES = ("b1", "i4", "i8", "f4", "f8")
MAX_SEQUENCE_LENGTH = 1024


class PickledModule:
    """The state of a PyTorch module, which must be of one of `class_names`, if any are given."""

    def __init__(self, value: Any, path: str, *class_names: str) -> None:
        self.path = path
        match value:
            case Placeholder(
                "torch_utils.persistence._reconstruct_persistent_obj",
                ({"class_name": str(class_name), "state": dict(state)},),
            ) | Placeholder(class_name, _, dict(state)) if (
                not class_names or class_name.rpartition(".")[2] in class_names
            ):
                self.state = state
            case _:
                raise Malformed(f"{path} is not a {' or '.join(class_names) or 'module'}")

    def __getitem__(self, name: str) -> Any:
        """A plain attribute: None, a number, a string, or a list of those."""
        if name not in self.state:
            raise Malformed(f"{self.path} has no {name}")
        try:
            return _plain(self.state[name])
        except (ValueError, TypeError) as error:
            raise Malformed(f"{self.path}.{name} is not a plain value") from error

    def child(self, name: str, *class_names: str) -> "PickledModule":
        return PickledModule(self._entry("_modules", name), f"{self.path}.{name}", *class_names)

    def tensor(self, name: str) -> np.ndarray | None:
        """A read-only view of a parameter or buffer, or None if there is none. `name` may have dots."""
        child, dot, rest = name.partition(".")
        if dot:
            return self.child(child).tensor(rest)
        value = self._entry("_parameters", name) or self._entry("_buffers", name)
        try:
            return None if value is None else _tensor(value)
        except (ValueError, TypeError, OverflowError, Malformed) as error:
            raise Malformed(f"{self.path}.{name} is not a whole tensor of floating-point numbers") from error

    def _entry(self, table: str, name: str) -> Any:
        entries = self.state.get(table)
        return entries.get(name) if isinstance(entries, dict) else None


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple) and len(value) <= MAX_SEQUENCE_LENGTH:
        return [_scalar(item) for item in value]
    match _numpy_function(value), value:
        case ("_reconstruct", Placeholder(state=(_, _, dtype, _, raw))) | (
            "_frombuffer",
            Placeholder(_, (raw, dtype, *_)),
        ):
            return _numbers(dtype, raw).tolist()
    return _scalar(value)


def _scalar(value: Any) -> Any:
    if value is None or isinstance(value, int | float | str):
        return value
    if _numpy_function(value) == "scalar":
        return _numbers(*value.arguments).item()
    raise TypeError("not a scalar")


def _numpy_function(value: Any) -> str | None:
    """NumPy has moved its private functions between modules, so only their own names count."""
    if isinstance(value, Placeholder) and value.name.startswith("numpy."):
        return value.name.rpartition(".")[2]
    return None


def _numbers(dtype: Any, raw: Any) -> np.ndarray:
    match dtype, raw:
        case Placeholder("numpy.dtype", (code, *_), (_, "<" | ">" | "|" as order, *_)), bytes() | bytearray():
            if code in NUMBER_TYPES and len(raw) <= 8 * MAX_SEQUENCE_LENGTH:
                return np.frombuffer(raw, order + code)
    raise TypeError("not a short array of numbers")


def _tensor(value: Any) -> np.ndarray:
    match value:
        case Placeholder(
            "torch._utils._rebuild_parameter" | "torch._utils._rebuild_parameter_with_state", (data, *_)
        ):
            value = data
        case Placeholder(
            "torch._tensor._rebuild_from_type_v2", (Placeholder(rebuild), _, tuple(arguments), _)
        ):
            value = Placeholder(rebuild, arguments)  # a tensor with attributes of its own
    match value:
        case Placeholder(
            "torch._utils._rebuild_tensor_v2",
            (
                Placeholder("torch.storage._load_from_bytes", (bytes(raw),)),
                int(offset),
                tuple(shape),
                tuple(steps),
                *_,
            ),
        ) if len(shape) <= 4 and all(isinstance(n, int) and n >= 0 for n in (offset, *shape, *steps)):
            storage = _storage(raw)
            reach = offset + sum((size - 1) * step for size, step in zip(shape, steps, strict=True))
            if 0 < math.prod(shape) <= len(storage) and reach < len(storage):
                strides = [step * storage.itemsize for step in steps]
                return np.ndarray(shape, storage.dtype, storage, offset * storage.itemsize, strides)
    raise TypeError("not a tensor")


def _storage(raw: bytes) -> np.ndarray:
    """PyTorch's legacy format: five pickles, an element count, then the elements."""
    stream = io.BytesIO(raw)
    magic, _version, _platform, identifier, _keys = (trace(stream, max_opcodes=256) for _ in range(5))
    match identifier:
        case ("storage", Placeholder(kind), *_) if magic == STORAGE_MAGIC and kind in STORAGE_TYPES:
            count = int.from_bytes(stream.read(8), "little")
            return np.frombuffer(raw, STORAGE_TYPES[kind], count, stream.tell())
    raise TypeError("not a storage")
