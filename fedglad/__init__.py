"""Federated dataset distillation. The names below are the public interface; PyTorch loads on first use."""

import pkgutil
from typing import TYPE_CHECKING, Any

from fedglad.core.errors import FedgladError, InputError, RunError

if TYPE_CHECKING:
    from fedglad.commands.audit import audit
    from fedglad.commands.contribute import contribute
    from fedglad.commands.distill import distill
    from fedglad.commands.evaluate import evaluate
    from fedglad.commands.export import export
    from fedglad.commands.partition import partition
    from fedglad.commands.report import report
    from fedglad.commands.sweep import sweep
    from fedglad.commands.train import train
    from fedglad.runs.backbones import load_model
    from fedglad.runs.dataset import SyntheticDataset, load_synthetic
    from fedglad.runs.result import Result

__all__ = [
    "FedgladError",
    "InputError",
    "Result",
    "RunError",
    "SyntheticDataset",
    "audit",
    "contribute",
    "distill",
    "evaluate",
    "export",
    "load_model",
    "load_synthetic",
    "partition",
    "report",
    "sweep",
    "train",
]

_HOMES = {
    "Result": "fedglad.runs.result",
    "load_model": "fedglad.runs.backbones",
    "load_synthetic": "fedglad.runs.dataset",
    "SyntheticDataset": "fedglad.runs.dataset",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = _HOMES.get(name, f"fedglad.commands.{name}")
    return pkgutil.resolve_name(f"{home}:{name}")
