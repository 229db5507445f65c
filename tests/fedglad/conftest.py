import functools
import importlib
import sys

import pytest

from fedglad import trust
from tests.fedglad import finished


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


@pytest.fixture(scope="session")
def made(tmp_path_factory, made_from):
    """Gives a finished run of one of `finished.KINDS`, which must not be changed."""
    return functools.cache(lambda kind: finished.run(kind, made_from, tmp_path_factory.mktemp(kind)))


@pytest.fixture(scope="session")
def made_from(tmp_path_factory):
    """The path of those runs' data."""
    return finished.data(tmp_path_factory.mktemp("data"))
