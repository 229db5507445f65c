import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from fedglad.config.data import DataSettings
from fedglad.core.errors import InputError
from fedglad.data.cache import map_bytes
from fedglad.data.loading import load_dataset
from fedglad.events import Progress
from tests.fedglad.data.making import class_files, flat, levels, write


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDGLAD_CACHE", str(tmp_path / "cache"))
    return write(tmp_path / "data", class_files("train/", 2) | class_files("test/", 1))


def read(folder, **options):
    """The training levels, and whether anything had to be decoded."""
    events = []
    train = load_dataset(DataSettings(data_path=folder, **options), events.append).train
    found = levels(train)
    train.images.zero_()  # which must not reach the cache
    return found, any(isinstance(event, Progress) for event in events)


def test_images_are_decoded_again_only_when_files_or_options_change(folder):
    assert read(folder) == ([0, 1, 2, 3], True)
    assert read(folder, nworkers=3, partition_seed=1) == ([0, 1, 2, 3], False)
    assert read(folder, window=(0, 51)) == ([0, 5, 10, 15], True)
    write(folder, {"train/cat/001.png": flat(99)})
    assert read(folder) == ([0, 99, 2, 3], True)


@pytest.mark.parametrize("name", ["index.json", "train.uint8"])
def test_a_damaged_entry_is_rebuilt(folder, name):
    read(folder)
    os.truncate(next(folder.parent.glob(f"cache/decoded/*/{name}")), 10)
    assert read(folder) == ([0, 1, 2, 3], True)


def test_an_interrupted_entry_is_not_accepted(folder):
    def interrupt(event):
        if isinstance(event, Progress) and event.done == event.total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        load_dataset(DataSettings(data_path=folder), interrupt)
    assert read(folder) == ([0, 1, 2, 3], True)


def test_concurrent_loads_decode_once(folder):
    with ThreadPoolExecutor(3) as pool:
        results = sorted(pool.map(read, [folder] * 3))
    assert results == [([0, 1, 2, 3], decoded) for decoded in (False, False, True)]


@pytest.mark.skipif(sys.platform != "linux", reason="needs a sparse file")
def test_a_file_larger_than_memory_can_be_mapped(tmp_path):
    size = 2 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with (tmp_path / "vast").open("wb") as file:
        file.seek(size - 1)
        file.write(b"\7")
    assert map_bytes(tmp_path / "vast")[size - 1] == 7
    (tmp_path / "vast").unlink()


def test_the_entries_used_longest_ago_make_room_but_none_that_is_in_use(folder, monkeypatch):
    cache, entries = folder.parent / "cache", []
    for high in (51, 52, 53):
        read(folder, window=(0, high))
        entries += set(cache.glob("decoded/*/")) - set(entries)
    (cache / "features").mkdir()
    (features := cache / "features" / f"{'a' * 32}.safetensors").write_bytes(b"old")
    for age, entry in enumerate([*entries, features], start=2):
        os.utime(entry, (time.time() - 3600 * age,) * 2)
    size = sum(file.stat().st_size for file in entries[0].iterdir())

    monkeypatch.setenv("FEDGLAD_CACHE_GB", f"{2.5 * size / 1e9:.12f}")
    assert not read(folder, window=(0, 53))[1]
    assert [entry.exists() for entry in (*entries, features)] == [True, False, True, False]
    monkeypatch.setenv("FEDGLAD_CACHE_GB", "0")
    assert read(folder, window=(0, 52))[1]
    assert [entry.exists() for entry in entries] == [False, True, True]
    monkeypatch.setenv("FEDGLAD_CACHE_GB", "20 GB")
    with pytest.raises(InputError, match="Give a number of GB"):
        read(folder)
