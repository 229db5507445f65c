import sys

import psutil
import pytest
import torch

from fedglad.core import records
from fedglad.core.records import Record


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's memory maps")
@pytest.mark.parametrize("windows", [False, True])
def test_no_file_stays_mapped_where_it_could_then_not_be_deleted(windows, monkeypatch, tmp_path):
    monkeypatch.setattr(records, "MAPPING_LOCKS_FILES", windows)
    Record({"part": {"x": torch.arange(5000)}}).save(path := tmp_path / "a.safetensors")
    record = Record.load(path)
    assert (str(path) in {region.path for region in psutil.Process().memory_maps()}) != windows
    assert record.parts["part"]["x"].tolist() == list(range(5000))
