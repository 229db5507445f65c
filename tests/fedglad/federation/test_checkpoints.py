import pytest
import torch

from fedglad.errors import InputError
from fedglad.federation.checkpoints import Checkpoints
from fedglad.federation.messages import Record

RECORD = Record({"model/A": {"blocks.0.weight": torch.arange(6.0).view(2, 3).T}}, {"round": [1, "é"]})


def test_a_record_survives_the_disk(tmp_path):
    RECORD.save(tmp_path / "r.safetensors")
    loaded = Record.load(tmp_path / "r.safetensors")
    torch.testing.assert_close(loaded.parts, RECORD.parts)
    assert loaded.values == RECORD.values


@pytest.mark.parametrize("keep", [0, 7, 40, -1])
def test_a_truncated_record_is_named(keep, tmp_path):
    RECORD.save(path := tmp_path / "r.safetensors")
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(InputError, match=r"r\.safetensors is damaged"):
        Record.load(path)


@pytest.mark.parametrize(("keep_all", "left"), [(False, 3), (True, 5)])
def test_old_files_go_only_when_a_round_is_committed(keep_all, left, tmp_path):
    checkpoints = Checkpoints(tmp_path, keep_all)
    for client in (0, 1):
        checkpoints.save_client(client, 1, RECORD)
    checkpoints.commit(1, RECORD)
    checkpoints.save_client(0, 2, Record(values={"newer": True}))
    assert len(list(tmp_path.iterdir())) == 4
    checkpoints.commit(2, RECORD)
    assert len(list(tmp_path.iterdir())) == left
    assert [checkpoints.load_client(k).values for k in range(3)] == [{"newer": True}, RECORD.values, {}]
