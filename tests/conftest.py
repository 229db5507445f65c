import os
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(scope="session")
def shared():
    """The folder of golden data beside the checkout."""
    if not (SHARED / "golden").is_dir():
        pytest.skip("needs the golden data in ../shared")
    return SHARED


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep the tests out of the user's cache. Name a FEDGLAD_TEST_CACHE to keep the kernels between runs."""
    root = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:  # all workers share one, so that kernels are built once
        root = root.parent
    folder = os.environ.get("FEDGLAD_TEST_CACHE") or root / "cache"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDGLAD_CACHE", str(folder))
        yield


@pytest.fixture
def narrow_layers_sliced(monkeypatch):
    """Let miniature networks take sparse steps, which would not pay."""
    monkeypatch.setattr("fedglad.models.sparse.LEAST_SAVING", 0)
