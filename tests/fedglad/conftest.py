import functools
import importlib
import sys

import pytest

from fedglad.core import trust
from fedglad.data import partition
from tests.fedglad import finished


@pytest.fixture(scope="session", autouse=True)
def each_heat_map_drawn_once():
    """Most miniature runs share a partition, whose picture would be much of their time."""
    draw, drawn = partition.save_heat_map, {}

    def save(path, counts, *texts):
        if (key := repr((counts.tolist(), texts))) not in drawn:
            draw(path, counts, *texts)
            drawn[key] = path.read_bytes()
        path.write_bytes(drawn[key])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(partition, "save_heat_map", save)
        yield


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
