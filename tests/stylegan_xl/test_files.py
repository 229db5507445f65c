import io
import json
import pickle
import random
import re
from pathlib import Path

import dill
import pytest
import safetensors
import safetensors.torch
import torch

import stylegan_xl
from stylegan_xl.errors import CheckpointError
from stylegan_xl.pickle_trace import Malformed, trace
from tests.stylegan_xl.snapshots import Persistent, assert_same, dumps, official, tiny


@pytest.fixture(scope="module")
def generator():
    return tiny()


@pytest.fixture
def load(tmp_path):
    def load_bytes(content):
        (tmp_path / "network.pkl").write_bytes(content)
        return stylegan_xl.load(tmp_path / "network.pkl")

    return load_bytes


@pytest.fixture
def saved(generator, tmp_path):
    path = tmp_path / "new folder" / "générateur.safetensors"
    stylegan_xl.save(generator, path)
    return path


def refused(cause):
    return pytest.raises(
        CheckpointError, match=f"network.pkl cannot be loaded: .*{cause}.*Expected an official"
    )


class Touch:
    """Creates a file when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,), {"state": 1}, iter([1, 2]), iter([((1, 2), 3)])


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_reads_every_pickle_protocol(generator, load, protocol):
    assert_same(load(dumps({"G": official(generator)}, protocol)), generator)


def test_reads_arrays_as_dill_writes_them(generator, load):
    assert_same(load(dumps({"G": official(generator)}, pickler=dill)), generator)


def test_prefers_the_averaged_generator(generator, load):
    other = official(tiny(seed=1))
    assert_same(load(dumps({"G": other, "G_ema": official(generator)})), generator)
    assert_same(load(dumps({"G": official(generator), "G_ema": None})), generator)


def test_runs_nothing_in_a_file(generator, load, tmp_path):
    cycle = [Touch(tmp_path / "ran"), {1, 2}, frozenset("a"), 2**100]
    cycle.append((cycle,))
    assert_same(load(dumps({"D": cycle, "G": official(generator)})), generator)
    assert not (tmp_path / "ran").exists()


def test_reads_views_and_half_precision(generator, load):
    root = official(generator)
    tensors = root["mapping"]["fc0"].state["_buffers"]
    weight = tensors["weight"].half()
    tensors["weight"] = torch.cat([weight.T, weight.T])[weight.shape[1] :].T
    assert torch.equal(load(dumps({"G": root})).mapping.fc0.weight, weight.float())


def test_one_average_w_serves_every_class(generator, load):
    root = official(generator)
    root["mapping"].state["_buffers"]["w_avg"] = average = torch.arange(8.0)
    ws = load(dumps({"G": root})).mapping(torch.ones(3, 4), [0, 1, 2], truncation_psi=0)
    assert torch.equal(ws, average.expand_as(ws))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda g: g["synthesis"].state.pop("layer_names"), "such as StyleGAN2"),
        (lambda g: g["synthesis"].state.update(output_scale=Path("x")), "output_scale is not a plain value"),
        (lambda g: g["synthesis"]["input"].state.update(size=[24, 12]), "not that of a square"),
        (lambda g: g["synthesis"]["input"].state.update(channels=10**9), "channels"),
        (lambda g: g["synthesis"]["L0_24_6"].state.update(padding=[0] * 4), "do not give its size"),
        (lambda g: g["mapping"].state["_modules"].update(fc0=Persistent("Other")), "fc0 is not a FullyConn"),
        (lambda g: g["mapping"].state["_buffers"].clear(), "lacks the tensor mapping.w_avg"),
        (lambda g: g["mapping"].state["_buffers"].update(w_avg=torch.ones(2, 2)), "has shape"),
        (lambda g: g["mapping"].state["_buffers"].update(w_avg=torch.ones(8) / 0), "not finite"),
        (lambda g: g["mapping"].state["_buffers"].update(w_avg=torch.ones(8).long()), "floating-point"),
    ],
)
def test_names_the_fault_in_a_generator(generator, load, damage, cause):
    root = official(generator)
    damage(root)
    with refused(cause):
        load(dumps({"G": root}))


FOREIGN = {
    "empty": b"",
    "web page": b"\n<!DOCTYPE html><p>Quota exceeded",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    "archive": b"PK\x03\x04....",
    "protocol 2": pickle.dumps({}, 2),
    "neither": b"hello",
    "not a dictionary with G_ema": pickle.dumps([1, 2]),
    "G is not a Generator": pickle.dumps({"G": 1}),
    "cut short": b"\x80\x04\x8e" + (2**60).to_bytes(8, "little"),
    "no description": safetensors.torch.save({"x": torch.ones(1)}),
}


@pytest.mark.parametrize("cause", FOREIGN)
def test_says_what_a_foreign_file_is(load, cause):
    with refused(cause):
        load(FOREIGN[cause])


def test_deep_nesting_is_harmless(load):
    with refused("not a dictionary with"):
        load(b"\x80\x04})" + b"\x85" * 100_000 + b"Ns.")  # {((((...),),),): None}


def test_instructions_are_limited():
    with pytest.raises(Malformed, match="limit of 50 instructions"):
        trace(io.BytesIO(pickle.dumps(list(range(100)))), max_opcodes=50)


def test_truncated_files_are_refused(generator, load, saved):
    for whole in (dumps({"G": official(generator)}), saved.read_bytes()):
        for length in (9, 200, len(whole) // 2, len(whole) - 1):
            with refused("cut short"):
                load(whole[:length])


def test_random_damage_raises_nothing_but_checkpoint_errors(generator, load, saved):
    draw, refusals = random.Random(0), 0
    for whole in (dumps({"G": official(generator)}), saved.read_bytes()) * 60:
        damaged = bytearray(whole)
        for _ in range(3):
            damaged[draw.randrange(len(whole))] = draw.randrange(256)
        try:
            load(damaged)
        except CheckpointError:
            refusals += 1
    assert refusals > 30


def test_missing_files_and_folders(tmp_path):
    with pytest.raises(CheckpointError, match=r"is not a file.*cifar10"):
        stylegan_xl.load("cifar11")
    with pytest.raises(CheckpointError, match="is a folder"):
        stylegan_xl.load(tmp_path)


def test_round_trip(generator, saved):
    first = saved.read_bytes()
    loaded = stylegan_xl.load(str(saved))
    assert not any(parameter.requires_grad for parameter in loaded.parameters())
    saved.write_bytes(bytes(len(first)))
    assert_same(loaded, generator)
    stylegan_xl.save(loaded.double(), saved)
    assert saved.read_bytes() == first


def test_saving_never_overwrites_a_pickle(generator, tmp_path):
    with pytest.raises(CheckpointError, match=re.escape(".safetensors")):
        stylegan_xl.save(generator, tmp_path / "cifar10.pkl")


def test_only_a_new_version_stops_a_file_from_loading(generator, load, saved):
    with safetensors.safe_open(saved, "pt") as file:
        header = json.loads(file.metadata()["stylegan_xl"])

    def rewritten(**changes):
        return safetensors.torch.save(generator.state_dict(), {"stylegan_xl": json.dumps(header | changes)})

    assert_same(load(rewritten(note="a later addition")), generator)
    with refused("version 2, which needs a newer release"):
        load(rewritten(format=2, architecture=None))
