import importlib
import sys

import pytest

from fedglad import trust


@pytest.fixture
def outside(tmp_path, monkeypatch):
    """Work in an empty folder, with no plug-in allowed yet. The result writes a module there."""
    written = set()

    def write(name, source):
        path = tmp_path / f"{name.replace('.', '/')}.py"
        path.parent.mkdir(exist_ok=True)
        path.write_text(source, encoding="utf-8")
        written.add(name.partition(".")[0])
        importlib.invalidate_caches()
        return path

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(trust, "_allowed", set())
    yield write
    for name in [name for name in sys.modules if name.partition(".")[0] in written]:
        del sys.modules[name]
