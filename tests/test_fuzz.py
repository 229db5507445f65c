"""A few of the fuzzer's cases, and each kind of fault that it has found."""

import gzip
import json
import shutil
import struct
import tracemalloc
from collections import Counter
from pathlib import Path

import pytest
import safetensors.torch
import torch

import fedglad
import stylegan_xl
from fedglad.config.data import DataSettings
from fedglad.core.records import Record
from fedglad.data.loading import load_dataset
from scripts.fuzz import READERS, Cases
from stylegan_xl.errors import CheckpointError
from tests.fedglad.finished import command

SERVER = "checkpoints/server_round_00001.safetensors"


@pytest.fixture(autouse=True)
def cases(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Cases()


@pytest.mark.parametrize("reader", READERS)
def test_damage_is_read_or_refused(reader, cases):
    seeds = range(8 if reader in ("checkpoint", "training") else 30)
    assert Counter(cases.run(reader, seed) for seed in seeds)["refused"] > 0


def test_a_readers_crash_is_not_taken_for_a_refusal(cases, monkeypatch):
    monkeypatch.setattr(stylegan_xl, "load", lambda path: int("damaged"))
    with pytest.raises(ValueError, match="damaged"):
        cases.run("generator", 0)


@pytest.mark.parametrize(
    ("dtype", "gain", "cause"),
    [(torch.int64, 1, "types"), (torch.float8_e4m3fn, 1, "types"), (torch.float32, 1e39, "weight_gain")],
)
def test_a_generator_whose_numbers_are_not_usable_floats(dtype, gain, cause):
    with safetensors.safe_open("generator.safetensors", "pt") as file:
        header = json.loads(file.metadata()["stylegan_xl"])
    header["architecture"]["fourier"]["affine"]["weight_gain"] = gain
    tensors = {name: x.to(dtype) for name, x in safetensors.torch.load_file("generator.safetensors").items()}
    safetensors.torch.save_file(tensors, "odd.safetensors", {"stylegan_xl": json.dumps(header)})
    with pytest.raises(CheckpointError, match=cause):
        stylegan_xl.load("odd.safetensors")


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_an_idx_header_cannot_claim_memory(pack):
    Path("idx").mkdir()
    for name in ("images-idx3", "labels-idx1"):
        Path(f"idx/train-{name}-ubyte").write_bytes(pack(struct.pack(">4I", 0x803, 2**20, 32, 32) + bytes(9)))
    tracemalloc.start()
    try:
        with pytest.raises(fedglad.InputError, match="header declares"):
            load_dataset(DataSettings(data_path="idx"))
        assert tracemalloc.get_traced_memory()[1] < 2**26
    finally:
        tracemalloc.stop()


def test_a_clients_file_in_place_of_the_servers_is_passed_over():
    shutil.copy("run/checkpoints/client_00000_round_00001_1.safetensors", f"run/{SERVER}")
    Path("run/summary.json").unlink()
    printed = command("distill", "--out", "run", "--resume")
    assert "server_round_00001.safetensors is damaged" in printed
    assert "0 of 1 rounds are done" in printed


@pytest.mark.parametrize(
    "other",
    [
        Record(values={"clients": [0, 2]}),
        Record(values={"absences": ["nobody"]}),
        Record({"model/ConvNet-w4": {"weight": torch.ones(1)}}),
        Record({"extra/last step": {"weight": torch.ones(1)}}),
        Record({"pool/1/0": {"images": torch.ones(1, 3, 32, 32), "labels": torch.tensor([0])}}),
        Record({"pool/1/0": {"images": torch.ones(1, 1, 32, 32), "labels": torch.tensor([2])}}),
    ],
)
def test_another_runs_checkpoint_is_refused_and_nothing_is_lost(other):
    before = fedglad.load_synthetic("run").images
    (Record.load(Path("run", SERVER)) | other).save(Path("run", SERVER))
    with pytest.raises(fedglad.InputError, match="do not fit together"):
        fedglad.distill(out="run", resume=True, rounds=2)
    assert fedglad.load_synthetic("run").images.equal(before)


@pytest.mark.parametrize(
    "other",
    [
        Record({"optimizer/0": {"momentum_buffer": torch.ones(1)}}),
        Record({"optimizer/0": {}}),
        Record(values={"step": -1}),
    ],
)
def test_another_trainings_checkpoint_is_refused(other):
    Path("plain/summary.json").unlink()
    (Record.load(last := max(Path("plain/checkpoints").iterdir())) | other).save(last)
    assert "do not fit together" in command("train", "--resume", "--out", "plain", status=2)


def test_an_audit_refuses_another_trainings_checkpoint():
    other = Record({"model": {"weight": torch.ones(1)}})
    (Record.load(last := max(Path("plain/checkpoints").iterdir())) | other).save(last)
    assert "do not fit together" in command("audit", "plain", status=2)
