"""Federated dataset distillation. The names below are the public interface; PyTorch loads on first use."""

import pkgutil
from typing import TYPE_CHECKING, Any

from fedglad.core.errors import FedgladError, InputError, RunError

if TYPE_CHECKING:
    from fedglad.commands.distill import distill
    from fedglad.runs.backbones import load_model
    from fedglad.runs.dataset import SyntheticDataset, load_synthetic
    from fedglad.runs.result import Result

__all__ = [
    "FedgladError",
    "InputError",
    "Result",
    "RunError",
    "SyntheticDataset",
    "distill",
    "load_model",
    "load_synthetic",
]

_HOMES = {
    "distill": "fedglad.commands.distill",
    "Result": "fedglad.runs.result",
    "load_model": "fedglad.runs.backbones",
    "load_synthetic": "fedglad.runs.dataset",
    "SyntheticDataset": "fedglad.runs.dataset",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pkgutil.resolve_name(f"{_HOMES[name]}:{name}")
