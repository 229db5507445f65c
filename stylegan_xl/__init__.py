"""StyleGAN-XL generators (Sauer, Schwarz and Geiger, 2022). PyTorch is imported on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stylegan_xl.description import Architecture
    from stylegan_xl.files import save
    from stylegan_xl.fresh import create
    from stylegan_xl.generator import Generator
    from stylegan_xl.schedule import architecture
    from stylegan_xl.sources import load, resolve

__all__ = ["Architecture", "Generator", "architecture", "create", "load", "resolve", "save"]

_HOMES = {
    "Architecture": "description",
    "Generator": "generator",
    "architecture": "schedule",
    "create": "fresh",
    "load": "sources",
    "resolve": "sources",
    "save": "files",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
