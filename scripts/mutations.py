"""Seeded damage to files that keeps enough of their structure to reach a reader's later checks."""

import gzip
import json
import math
import pickle
import pickletools
import struct
from collections.abc import Callable, Iterator
from random import Random
from typing import Any

import torch

from fedglad.core.records import Record

Mutation = Callable[[bytes, Random], bytes]

NUMBERS = (-1, 0, 1, 2, 3, 7, 255, 4096, 8192, 2**31 - 1, 2**32 - 1, 2**63, 10**400)
FLOATS = (-0.5, 1e-320, 1e39, 1e308, math.inf, math.nan)
VALUES: tuple[Any, ...] = (*NUMBERS, *FLOATS, None, True, "", "a/b", "\ud800", "x" * 5000, [], [[]], {})
STORED_TYPES = {"BOOL": 8, "U8": 8, "F8_E4M3": 8, "F4": 4, "BF16": 16, "U32": 32, "I64": 64, "C64": 64}
STORED_TYPES |= {"F8_E8M0": 8, "F6_E2M3": 6, "F16": 16, "F32": 32, "F64": 64}
TENSOR_TYPES = (torch.bool, torch.int64, torch.uint16, torch.float64, torch.bfloat16, torch.float8_e4m3fn)


def raw(content: bytes, draws: Random) -> bytes:
    """What disks and transfers do. Half of it falls on the first bytes, where headers are."""
    at = draws.randrange(min(len(content), draws.choice([64, len(content)])) or 1)
    span = draws.choice([1, 1, 4, 8, 512])
    patches = (draws.randbytes(span), bytes(span), b"\xff" * span, b"", content[at : at + span] * 2)
    if draws.random() < 0.15:
        return content[:at]
    return content[:at] + draws.choice(patches) + content[at + span :]


def tree(root: Any, draws: Random) -> Any:
    """JSON with one node replaced, removed or repeated."""
    holder = [json.loads(json.dumps(root))]
    parent, key = draws.choice(list(_places(holder)))
    old, action = parent[key], draws.randrange(5)
    if action == 0 and parent is not holder:
        del parent[key]
    elif action == 1 and isinstance(old, int | float | list | str):
        parent[key] = old * 2
    elif action == 2:
        other, place = draws.choice(list(_places([root])))
        parent[key] = other[place]
    else:
        parent[key] = draws.choice(VALUES)
    return holder[0]


def _places(node: Any) -> Iterator[tuple[Any, Any]]:
    """Of a long list, such as a filter's taps, only the start, or it would draw all the damage."""
    for key in node if isinstance(node, dict) else range(min(len(node), 4)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from _places(node[key])


def safetensors(content: bytes, draws: Random) -> bytes:
    """A file whose header is changed, down to the JSON within its metadata, and still has its length."""
    end = 8 + int.from_bytes(content[:8], "little")
    header, action = json.loads(content[8:end]), draws.randrange(6)
    metadata = header["__metadata__"]
    entry = header[draws.choice(sorted(header.keys() - {"__metadata__"}))]
    if action == 0:
        header = tree(header, draws)
    elif action == 1:  # the same bytes, as another type
        bits, kind = 8 * (entry["data_offsets"][1] - entry["data_offsets"][0]), draws.choice([*STORED_TYPES])
        same = bits == STORED_TYPES[kind] * math.prod(entry["shape"])
        entry |= {"dtype": kind, "shape": entry["shape"] if same else [bits // STORED_TYPES[kind]]}
    else:
        key = draws.choice(sorted(metadata))
        deep = draws.random() < 0.02
        metadata[key] = "[" * 100_000 if deep else json.dumps(tree(json.loads(metadata[key]), draws))
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text + content[end:]


def record(content: bytes, draws: Random) -> bytes:
    """A record with a valid checksum and other content, as another run or a faulty site would write."""
    found, action = Record.decode(content), draws.randrange(8)
    part = found.parts[name := draws.choice(sorted(name for name in found.parts if found.parts[name]))]
    tensor = part[key := draws.choice(sorted(part))]
    if action < 3:
        return Record(found.parts, tree(found.values, draws)).encode()
    if action == 3:
        moved = found.parts.pop(name)
        found.parts.update(draws.choice([{}, {name: {}}, {f"{name}/1": moved}, {f"{name}x": moved}]))
    elif action == 4:
        del part[key]
    elif action == 5:
        part[key] = tensor.to(draws.choice(TENSOR_TYPES))
    elif action == 6:
        part[key] = draws.choice([tensor[None], tensor[:0], tensor[:1], tensor[..., :1], tensor.sum()])
    else:
        part[key] = torch.full(tensor.shape, draws.choice([*FLOATS, -1, 99]), dtype=torch.float64).to(tensor)
    return found.encode()


def instructions(content: bytes, draws: Random) -> bytes:
    """A pickle with one instruction changed. A tensor's storage is several pickles within it."""
    steps = list(pickletools.genops(content))
    starts = [start or 0 for _, _, start in steps]
    pieces = [content[start:end] for start, end in zip(starts, [*starts[1:], len(content)], strict=True)]
    literals = [k for k, (_, argument, _) in enumerate(steps) if isinstance(argument, int | float | bytes)]
    k = draws.choice(literals if draws.random() < 0.7 else range(len(steps)))
    argument, action = steps[k][1], draws.randrange(6)
    if isinstance(argument, bytes) and action:
        at = draws.randrange(min(len(argument), 300) or 1)
        pieces[k] = _pushing(argument[:at] + raw(argument[at:], draws))
    elif action == 0:
        pieces[k] = draws.choice([b"", pieces[k] * 2, draws.choice(pieces)])
    elif action == 1:
        pieces[k] = pickle.LONG_BINGET + struct.pack("<I", draws.randrange(len(steps) // 4))
    else:
        pieces[k] = _pushing(draws.choice(VALUES))
    return b"".join(pieces)


def _pushing(value: Any) -> bytes:
    """The instructions for a value. They memoise nothing, which would renumber all that follows."""
    return pickletools.optimize(pickle.dumps(value, protocol=3))[2:-1]


def idx(content: bytes, draws: Random) -> bytes:
    """An IDX file of another type or shape, often with as many values as it declares, or a damaged gzip."""
    shape = list(struct.unpack_from(f">{content[3]}I", content, 4))
    values, at = content[4 + 4 * len(shape) :], draws.randrange(len(shape))
    size = draws.choice([0, 1, 2, 3, 5, 28, 1000, 2**16, 2**21, 2**31, 2**32 - 1])
    shape[at : at + draws.choice([0, 1, 1, 3])] = [size] * draws.choice([0, 1, 1, 1, 2, 70])
    if math.prod(shape) < 2**22 and draws.random() < 0.7:
        values = (values * (math.prod(shape) // len(values) + 1))[: math.prod(shape)]
    kind = draws.choice([8] * 8 + [9, 13])
    content = struct.pack(f">HBB{len(shape)}I", 0, kind, len(shape), *shape) + values
    packed = gzip.compress(content, compresslevel=1, mtime=0)
    return draws.choice([content, packed, raw(packed, draws)])
