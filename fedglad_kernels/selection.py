"""The rule for choosing a back end: the user's choice runs or fails; ours falls back, with one notice."""

import logging
import os
from collections.abc import Callable
from typing import TypeVar

VARIABLE = "STYLEGAN_XL_BACKEND"
BACKENDS = ("torch", "native", "triton")

Loaded = TypeVar("Loaded")


class KernelError(RuntimeError):
    """A back end cannot run on this machine."""


_first_failures: dict[str, KernelError] = {}


def forced_backend() -> str | None:
    """The back end that the environment asks for, if any."""
    name = os.environ.get(VARIABLE, "").strip().lower()
    if name and name not in BACKENDS:
        raise KernelError(f"{VARIABLE}={name} is not a back end. Use {', '.join(BACKENDS)}, or unset it.")
    return name or None


def load_or_fall_back(backend: str, load: Callable[[], Loaded]) -> Loaded | None:
    """What `load` returns, or None where plain PyTorch should do the work."""
    forced = forced_backend()
    if forced == "torch":
        return None
    try:
        return load()
    except KernelError as error:
        if forced == backend:
            raise KernelError(f"{VARIABLE}={backend} cannot run. {error}") from None
        if _first_failures.setdefault(backend, error) is error:
            logging.getLogger(__package__).warning(
                "Using plain PyTorch, which is slower than the %s kernels. %s", backend, error
            )
        return None
