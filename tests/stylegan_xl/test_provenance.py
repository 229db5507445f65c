import json

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch

import stylegan_xl
from stylegan_xl import provenance
from stylegan_xl.errors import CheckpointError
from stylegan_xl.provenance import Provenance


def hashes(*values):
    return np.array(values, np.uint64)


@pytest.fixture
def generator():
    generator = stylegan_xl.create("compact", channels=4, w_dim=8)
    generator.provenance = Provenance(official="cifar10").after("scans", hashes(2**64 - 1, 7), ["a", "b"])
    return generator


def rewritten(generator, path, change):
    stylegan_xl.save(generator, path)
    with safetensors.safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["stylegan_xl"])
    change(header)
    safetensors.torch.save_file(generator.state_dict(), path, {"stylegan_xl": json.dumps(header)})
    return path


def test_the_record_grows_with_each_training_and_survives_a_file(generator, tmp_path):
    generator.provenance = generator.provenance.after("tiles\x1b", hashes(7, 3, 9))
    stylegan_xl.save(generator, tmp_path / "g.safetensors")
    record = stylegan_xl.load(tmp_path / "g.safetensors").provenance
    assert record.describe() == [
        "the data of the official cifar10",
        "2 images of scans",
        "3 images of tiles?",
    ]
    assert record.count_seen(hashes(3, 4, 7, 2**64 - 2, 2**64 - 1)) == 3
    assert not record.sampled and not record.classes


def test_the_record_is_bounded_and_says_when_it_is_a_sample(monkeypatch):
    monkeypatch.setattr(provenance, "MAX_FINGERPRINTS", 3)
    record = Provenance()
    for number in reversed(range(40)):
        record = record.after("x" * 500, hashes(number))
    assert record.sampled and len(record.datasets) == provenance.MAX_DATASETS
    assert [record.count_seen(hashes(number)) for number in range(5)] == [1, 1, 1, 0, 0]


def test_weights_that_changed_off_the_record_are_marked(generator, tmp_path):
    assert stylegan_xl.create("compact", channels=4).provenance == Provenance()
    assert not generator.double().provenance.unknown
    with torch.no_grad():
        generator.synthesis.input.weight[0, 0] += 1e-3
    stylegan_xl.save(generator, tmp_path / "g.safetensors")
    record = stylegan_xl.load(tmp_path / "g.safetensors").provenance
    assert record.unknown and record.count_seen(hashes(7)) == 1


def test_a_file_without_a_record_claims_nothing(generator, tmp_path):
    path = rewritten(generator, tmp_path / "g.safetensors", lambda header: header.pop("provenance"))
    assert stylegan_xl.load(path).provenance.describe() == ["unrecorded data"]


@pytest.mark.parametrize("fault", [{"format": 2}, {"fingerprints": "AAAA"}, {"fingerprints": "?"}])
def test_a_record_that_cannot_be_understood_is_refused(fault, generator, tmp_path):
    path = rewritten(generator, tmp_path / "g.safetensors", lambda header: header["provenance"].update(fault))
    with pytest.raises(CheckpointError, match="provenance"):
        stylegan_xl.load(path)
