import errno
import json
import signal
import subprocess
import sys
import time

import pytest
import torch
from torch.utils.data import TensorDataset

import fedglad
from fedglad.core.records import Record
from fedglad.events import Notice
from fedglad.federation.clients import ClientHalf
from fedglad.runs.folder import RunFolder
from tests.fedglad import toy
from tests.fedglad.finished import command

OPTIONS = {"rounds": 3, "eval_mode": "S", "eval_it": 1, "keep_latents": True}


def content(folder):
    """All that a run leaves, but for times and notices."""
    events = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    last = max((folder / "checkpoints").glob("server_round_*"))
    return (
        json.loads((folder / "summary.json").read_text()) | {"seconds": 0},
        [event | {"seconds": 0} for event in events if event["event"] != "notice"],
        {path.name: torch.load(path).numpy().tobytes() for path in folder.glob("*.pt")},
        Record.load(last).digest(),
    )


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def resume(folder, **options):
    """The notices."""
    events = []
    options = {"dataset": toy.datasets()} | options
    fedglad.distill(out=folder, resume=True, listener=events.append, **options)
    return "\n".join(event.text for event in events if isinstance(event, Notice))


def stop_at(monkeypatch, owner, name, call, error=KeyboardInterrupt):
    """Make one call of a method fail. Returns the arguments of all calls."""
    original, calls = getattr(owner, name), []

    def stopping(*arguments):
        calls.append(arguments)
        if len(calls) == call:
            raise error
        return original(*arguments)

    monkeypatch.setattr(owner, name, stopping)
    return calls


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return content(toy.distill(tmp_path_factory.mktemp("unbroken"), **OPTIONS).folder)


@pytest.fixture
def stopped(tmp_path, monkeypatch):
    """In round 3, with one client done. Yields the folder and the turns that were begun."""
    turns = stop_at(monkeypatch, ClientHalf, "take_turn", 6)
    with pytest.raises(KeyboardInterrupt):
        toy.distill(tmp_path, **OPTIONS)
    return tmp_path, turns


def test_only_the_client_in_progress_is_lost(stopped, unbroken):
    folder, turns = stopped
    with (folder / "metrics.jsonl").open("a") as log:
        log.write('{"format": 1, "ev')
    assert "2 of 3 rounds are done" in resume(folder)
    assert [(request.round, client) for _, request, client, *_ in turns[5:]] == [(3, 1), (3, 1)]
    assert content(folder) == unbroken


def test_a_stopped_runs_last_set_can_be_exported(stopped):
    assert "did not finish. This is the set of its round 2" in command("export", stopped[0])
    exported = fedglad.load_synthetic(stopped[0] / "export.npz", normalised=True)
    torch.testing.assert_close(exported.images, torch.load(stopped[0] / "images_00002.pt"))
    assert exported.manifest["evaluation"] == {}


@pytest.mark.parametrize("write", [1, 3, 4, 5, 12, 19])
def test_a_full_disk_at_any_write(write, unbroken, tmp_path, monkeypatch):
    stop_at(monkeypatch, Record, "save", write, OSError(errno.ENOSPC, "No space left on device"))
    with pytest.raises(fedglad.RunError, match=r"no space left.*--resume"):
        toy.distill(tmp_path, **OPTIONS)
    resume(tmp_path)
    assert content(tmp_path) == unbroken


@pytest.mark.parametrize(
    "options",
    [
        {"method": "fedaf", "jobs": 2},
        {"method": "feddg"},
        {"method": "fednova", "frac": 0.5},
        {"distil_every": 2, "server_momentum": 0.5, "prior_shift": 1.0},
        {"learn_g_after": True, "pool": "all"},
        {"objective": "ridge", "learn_g": True, "learn_labels": True},
    ],
    ids=str,
)
def test_other_methods_resume_exactly_on_colour_images(options, tmp_path, monkeypatch):
    tints = torch.tensor([1.0, 0.8, 0.5])[:, None, None]
    data = tuple(TensorDataset((images * tints).byte(), labels) for images, labels in toy.arrays())
    options = toy.options(dataset=data, rounds=2, **options)
    fedglad.distill(out=tmp_path / "whole", **options)
    stop_at(monkeypatch, ClientHalf, "take_turn", {"fedaf": 8, "fednova": 2}.get(options.get("method"), 4))
    with pytest.raises(KeyboardInterrupt):
        fedglad.distill(out=tmp_path / "broken", **options)
    resume(tmp_path / "broken", dataset=data)
    assert content(tmp_path / "broken") == content(tmp_path / "whole")


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_real_signals(tmp_path):
    flags = toy.flags(tmp_path, rounds=6, eval_mode="S")
    words = [sys.executable, "-m", "fedglad", "distill", *flags, "--resume", "--out", tmp_path / "run"]
    for number, how in ((1, signal.SIGKILL), (3, signal.SIGTERM)):
        with subprocess.Popen(words, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True) as run:
            while run.poll() is None and not list(tmp_path.glob(f"run/checkpoints/*round_0000{number}*")):
                time.sleep(0.005)
            run.send_signal(how)
            said = run.communicate()[1]
        assert run.returncode != 0
        assert "Traceback" not in said
    assert "--resume" in said
    fedglad.distill(out=tmp_path / "run", resume=True)
    fedglad.distill(out=tmp_path / "whole", config=tmp_path / "run/config.toml")
    assert content(tmp_path / "run") == content(tmp_path / "whole")


@pytest.mark.parametrize("name", ["server_round_00002", "client_00001_round_00002_1"])
def test_a_damaged_checkpoint_falls_back(name, stopped, unbroken):
    path = stopped[0] / f"checkpoints/{name}.safetensors"
    path.write_bytes(path.read_bytes()[:-4] + b"oops")
    said = resume(stopped[0])
    assert f"{path} is damaged" in said
    assert "1 of 3 rounds are done" in said
    assert content(stopped[0]) == unbroken


def test_changes_are_refused_by_name_and_nothing_is_touched(stopped):
    folder, (train, validation, test) = stopped[0], toy.datasets()
    before, images = snapshot(folder), train.tensors[0].clone()
    images[7, 0, 9, 9] += 1
    for options, message in (
        ({"lr_net": 0.123, "seed": 4}, r"--lr-net was .*, not 0.123; --seed was 0, not 4"),
        ({"rounds": 1}, "has done 2 rounds, so --rounds cannot be 1"),
        ({"bias": 0.5}, "--bias was unset, not 0.5"),
        (
            {"dataset": (TensorDataset(images, train.tensors[1]), validation, test)},
            "its training data changed",
        ),
    ):
        with pytest.raises(fedglad.InputError, match=message):
            resume(folder, **options)
    with pytest.raises(fedglad.InputError, match="continue with --resume"):
        toy.distill(folder)
    assert snapshot(folder) == before
    assert "another --sg-batch" in resume(folder, sg_batch=3, quorum=1, deadline=600)


def test_a_finished_run_is_left_alone_or_extended(tmp_path):
    first = toy.distill(tmp_path / "run", rounds=2)
    before = snapshot(first.folder)
    again = fedglad.distill(dataset=toy.datasets(), out=first.folder, resume=True)
    assert torch.equal(again.images, first.images)
    assert snapshot(first.folder) == before
    resume(first.folder, rounds=4)
    assert content(first.folder) == content(
        toy.distill(tmp_path / "long", rounds=4, schedule_rounds=2).folder
    )
    assert not list(first.folder.glob("checkpoints/*round_00002*"))


def test_a_stopped_extension_leaves_the_finished_result_and_can_be_cut_short(tmp_path, monkeypatch):
    first = toy.distill(folder := tmp_path / "run", rounds=2)
    with monkeypatch.context() as patch:
        stop_at(patch, ClientHalf, "take_turn", 7)
        with pytest.raises(KeyboardInterrupt):
            resume(folder, rounds=300)
    assert json.loads((folder / "summary.json").read_text()) == first.summary
    command("report", folder)
    command("export", folder, "--latents")
    assert torch.equal(fedglad.load_synthetic(folder / "export.npz").images, first.images)
    assert not torch.equal(fedglad.load_synthetic(folder, round=5).images, first.images)
    with pytest.raises(fedglad.InputError, match="Give 5 or more, or 2 for the finished result"):
        resume(folder, rounds=3)
    assert "finished already" in resume(folder, rounds=2)
    assert "finished already" in resume(folder)
    resume(folder, rounds=5)
    assert content(folder) == content(toy.distill(tmp_path / "long", rounds=5, schedule_rounds=2).folder)


def test_a_folder_in_use_is_refused(tmp_path):
    with RunFolder.claim(tmp_path, tmp_path, ""), pytest.raises(fedglad.InputError, match="Another process"):
        resume(tmp_path)


def test_resume_never_adopts_other_files(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"loss": 0.3}')
    with pytest.raises(fedglad.InputError, match="not empty"):
        resume(tmp_path)
    with pytest.raises(fedglad.InputError, match="Add --out"):
        resume(None)
