"""A fingerprint of a plug-in's source, so that a changed plug-in is run again."""

import ast
import contextlib
import hashlib
import sys
from pathlib import Path

from fedglad.core import trust

_INSTALLED = {"site-packages", "dist-packages"}
_OURS = {"fedglad", "fedglad_kernels", "stylegan_xl"}


def source_digest(name: str) -> str:
    """It covers the plug-in's whole top-level package, and what that imports from the folder it lies in."""
    trust.load(name)
    top = sys.modules[name.partition(":")[0].partition(".")[0]]
    waiting = [Path(place) for place in getattr(top, "__path__", None) or [str(top.__file__)]]
    contents: dict[Path, bytes] = {}
    while waiting:
        unit = waiting.pop()
        for file in sorted(unit.rglob("*.py")) if unit.is_dir() else [unit]:
            if (place := file.relative_to(unit.parent)) in contents or not file.is_file():
                continue
            contents[place] = file.read_bytes()
            if unit.parent.name not in _INSTALLED:
                modules = sorted(_imports(contents[place]) - _OURS)
                waiting += [unit.parent / (module + suffix) for module in modules for suffix in ("", ".py")]
    listing = [(place.as_posix(), content) for place, content in sorted(contents.items())]
    return hashlib.sha256(repr(listing).encode()).hexdigest()


def _imports(source: bytes) -> set[str]:
    modules = []
    with contextlib.suppress(SyntaxError, ValueError):  # a file that the plug-in never imports
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                modules += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                modules.append(node.module)
    return {module.partition(".")[0] for module in modules}
