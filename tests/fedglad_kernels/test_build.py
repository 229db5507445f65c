import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from fedglad_kernels import build
from fedglad_kernels.selection import KernelError
from tests.stylegan_xl.ops.cases import needs_compiler

pytestmark = needs_compiler


@pytest.fixture
def source(tmp_path, monkeypatch):
    folder = tmp_path / "a $pace: é"
    folder.mkdir()
    monkeypatch.setenv("FEDGLAD_CACHE", str(folder / "cache"))
    (folder / "answer.h").write_text("#ifndef ANSWER\n#define ANSWER 42\n#endif\n")
    (folder / "answer.cpp").write_text('#include "answer.h"\nextern "C" int answer() { return ANSWER; }\n')
    return folder / "answer.cpp"


def answer_afresh(source):
    """As a new process would."""
    return build._load_or_build(source).answer()


def cached(source):
    return sorted(source.parent.glob("cache/kernels/answer-*"))


def test_a_cached_library_is_not_built_again(source, monkeypatch):
    assert answer_afresh(source) == 42
    monkeypatch.delattr(build, "_build")
    assert answer_afresh(source) == 42


def test_headers_and_flags_are_part_of_the_key(source, monkeypatch):
    assert answer_afresh(source) == 42
    monkeypatch.setenv("CXX", f"{build._compile_command()[0]} -DANSWER=7")
    assert answer_afresh(source) == 7
    source.with_suffix(".h").write_text("#undef ANSWER\n#define ANSWER 8\n")
    assert answer_afresh(source) == 8


def test_a_damaged_library_is_replaced(source, tmp_path, monkeypatch):
    answer_afresh(source)
    (library,) = cached(source)
    damaged = tmp_path / "other" / "kernels" / library.name  # a copy, since the first one is mapped
    damaged.parent.mkdir(parents=True)
    damaged.write_bytes(library.read_bytes()[:2000])
    monkeypatch.setenv("FEDGLAD_CACHE", str(tmp_path / "other"))
    assert answer_afresh(source) == 42
    assert library.stat().st_size in [file.stat().st_size for file in damaged.parent.iterdir()]


def test_an_unwritable_cache_is_done_without(source, monkeypatch):
    monkeypatch.setenv("FEDGLAD_CACHE", str(source))  # a file, which stops root too
    assert answer_afresh(source) == 42


def test_builders_may_race(source):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer_afresh, [source] * 4)) == [42] * 4


def test_a_kill_while_filling_the_cache_leaves_nothing_in_the_way(source):
    script = """
import os, pathlib, shutil, sys
from fedglad_kernels.build import load_library

def die_halfway(built, target):
    target.write_bytes(built.read_bytes()[:2000])
    os.kill(os.getpid(), 9)

shutil.copyfile = die_halfway
load_library(pathlib.Path(sys.argv[1]))
"""
    environment = os.environ | {"TMPDIR": str(source.parent)}
    assert subprocess.run([sys.executable, "-c", script, source], env=environment).returncode == -9
    assert not cached(source)
    assert answer_afresh(source) == 42


def test_ninja_need_not_be_on_the_path(source, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", build._compile_command()[0])
    for tool in ("as", "ld"):
        (tmp_path / tool).symlink_to(shutil.which(tool))
    monkeypatch.setenv("PATH", str(tmp_path))
    assert build.load_library(source).answer() == 42


def test_a_compile_error_is_named(source):
    source.write_text("#error out of tune\n")
    with pytest.raises(KernelError, match="out of tune"):
        build.load_library(source)
