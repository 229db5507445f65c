"""A PyTorch device that computes on the CPU, and refuses what CUDA or Apple's GPUs would.

Importing this module changes PyTorch for good, so only a process of its own may.
"""

import collections
import copy
import functools
import sys
import traceback
from pathlib import Path

import torch
from torch import Tensor
from torch.utils import _pytree as tree
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

NAME = "standin"
NO_KERNEL = {"grid_sampler_2d_backward", "index_copy", "index_copy_", "logspace", "vdot"}
"""On MPS, in PyTorch 2.6."""
COPYING = {"_to_copy", "copy_"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}

ANSWERING = {"_local_scalar_dense", "equal", "is_nonzero", "_linalg_check_errors"}
ANSWERING |= {"nonzero", "masked_select", "bincount", "_unique2", "unique_consecutive", "repeat_interleave"}
"""The host needs their result, or its size."""
STEPS = {("trainer", "step"), ("classifier", "step"), ("ddpm", "step"), ("gan", "step")}
STEPS |= {("distiller", "steps"), ("source", "head_statistics"), ("inversion", "score")}
EXCHANGE = ("loop", "ask")

operations = collections.Counter()
"""How often each has run on the device."""
stalls = collections.Counter()
"""How often each function has made a training or fitting step wait for the device, or for a copy."""


def stall():
    """A message is checked on the host, so an exchange is no part of the step that asks for it."""
    places = [
        (Path(frame.f_code.co_filename).stem, frame.f_code.co_name)
        for frame, _ in traceback.walk_stack(sys._getframe())
        if frame.f_globals["__name__"].startswith(("fedglad", "stylegan_xl"))
    ]
    if next((place for place in places if place in STEPS or place == EXCHANGE), None) in STEPS:
        stalls[".".join(places[0])] += 1


def waits(name, args, kwargs):
    """Whether CUDA would."""
    if name == "copy_":
        return args[0].is_cpu or (args[1].is_cpu and not any(args[2:]))
    if name == "_to_copy":
        return kwargs.get("device", DEVICE).type == "cpu"
    if name in INDEXING:
        return any(x is not None and (x.is_cpu or x.dtype == torch.bool) for x in args[1])
    return name in ANSWERING


class Backend(_DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16]


_setup_privateuseone_for_python_backend(NAME, Backend())
DEVICE = torch.device(NAME, 0)


class Refused(BaseException):
    """No handler in the product may hide it."""


class DeviceGenerator(torch.Generator):
    """PyTorch makes no generator for a device written in Python, so this one only claims to be there."""

    seeds = set()  # noqa: RUF012

    def __new__(cls, device):
        return super().__new__(cls)

    def __init__(self, device):
        pass

    def manual_seed(self, seed):
        self.seeds.add(seed)
        return super().manual_seed(seed)


class OnDevice(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        if values.dtype == torch.float64:
            raise Refused("MPS has no float64")
        tensor = Tensor._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=DEVICE
        )
        tensor.held = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return run(operation, *args, **kwargs or {})

    def __deepcopy__(self, memo):
        twin = self.detach().clone().requires_grad_(self.requires_grad)
        vars(twin).update(copy.deepcopy({k: v for k, v in vars(self).items() if k != "held"}, memo))
        return twin

    def __format__(self, spec):
        return format(self.held, spec)

    def __repr__(self):
        return f"{self.held} on {DEVICE}"

    def tolist(self):
        stall()
        return self.held.tolist()


def check(name, args, kwargs):
    given = tree.tree_leaves((args, kwargs))
    on_cpu = [x for x in given if isinstance(x, Tensor) and x.is_cpu]
    if name in NO_KERNEL:
        raise Refused(f"MPS has no {name}")
    if name in COPYING:
        return
    if name in INDEXING:  # the indices may be on the CPU
        if any(x.is_cpu and x.ndim for x in (args[0], *args[2:3])):
            raise Refused(f"{name} mixes devices")
    elif any(x.ndim or name in ("cat", "stack") or (name.endswith("_") and x is args[0]) for x in on_cpu):
        raise Refused(f"{name} mixes devices")
    if any(isinstance(x, torch.Generator) and x.initial_seed() not in DeviceGenerator.seeds for x in given):
        raise Refused(f"{name} draws from a generator of the CPU")


def run(operation, *args, **kwargs):
    name = operation.overloadpacket.__name__
    operations[name] += 1
    check(name, args, kwargs)
    if waits(name, args, kwargs):
        stall()
    leaves = kwargs.get("device") is not None and kwargs["device"].type != NAME
    if "device" in kwargs and not leaves:
        kwargs["device"] = torch.device("cpu")
    inputs = {id(getattr(x, "held", x)): x for x in tree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)}
    args, kwargs = tree.tree_map_only(OnDevice, lambda x: x.held, (args, kwargs))
    result = operation(*args, **kwargs)

    def placed(values):
        if not (operation._schema.is_mutable and id(values) in inputs):
            return values if leaves else OnDevice(values)
        changed = inputs[id(values)]
        if (changed.shape, changed.stride()) != (values.shape, values.stride()):
            changed.data = OnDevice(values)
        return changed

    return tree.tree_map_only(Tensor, placed, result)


def copy_from(source, target, non_blocking=False):
    if source.is_cpu and not non_blocking:
        stall()
    target.held.copy_(getattr(source, "held", source))
    return target


# What makes a tensor from nothing, or from a list, never reaches `OnDevice`.
kernels = torch.library.Library("aten", "IMPL")
kernels.impl("_copy_from", copy_from, "PrivateUse1")
for factory in (torch.ops.aten.empty.memory_format, torch.ops.aten.empty_strided.default):
    kernels.impl(factory, functools.partial(run, factory), "PrivateUse1")


def prepare_thread():
    """Keep backward passes in this thread."""
    torch.autograd.set_multithreading_enabled(False)


prepare_thread()
torch.accelerator.synchronize = lambda device=None: stall()
