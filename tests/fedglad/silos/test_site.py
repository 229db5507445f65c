"""The server and the silos in one process, with their messages handed over in place of Flower."""

import contextlib
import pickle
import re

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import fedglad
import stylegan_xl
from fedglad.cli.main import main
from fedglad.config.silo import SiloSettings
from fedglad.core.errors import InputError
from fedglad.core.records import Record
from fedglad.events import Notice, ignore
from fedglad.federation.clients import ClientHalf
from fedglad.federation.methods.fedavg import FedAvg
from tests.fedglad import toy
from tests.fedglad.pretrained import tiny_backbone
from tests.fedglad.silos import sites

pytest.importorskip("flwr", reason="needs the flower extra")

from fedglad.silos import coordinator
from fedglad.silos.keys import Address, ServerKeys, make_keys
from fedglad.silos.protocol import Reply
from fedglad.silos.silo import Silo

DECLARED = {"examples": 60, "classes": ["0", "1", "2"], "res": 32}
PRIVATE = {"method": "fedavg", "epsilon": 2, "lot_size": 60}


class Federation:
    def __init__(self, folder):
        self.folder, self.local = folder, sites.write_data(folder)
        self.sites, self.heard, self.said = {}, [], []
        self.tamper_request = self.tamper_reply = lambda message: message
        make_keys(folder / "keys", Address("127.0.0.1", 1), ["north", "south"])

    def open(self, **options):
        """Start both silos, or start them again."""
        for name in ("north", "south"):
            own = {"data_path": self.folder / f"{name}.npz", "state": self.folder / name, "device": "cpu"}
            own["privacy"] = "epsilon" in options
            self.sites[name] = Silo(SiloSettings.resolve(own, options), self.listen)
        return self

    def listen(self, event):
        self.said += [event.text] if isinstance(event, Notice) else []

    def ask(self, messages, seconds, patience, check):
        for name, message in messages.items():
            self.heard.append(reply := self.sites[name].answer(self.tamper_request(message)))
            yield name, self.tamper_reply(reply) if name == "south" else reply

    def run(self, out="run", **options):
        server = {
            "engine": "flower",
            "keys": self.folder / "keys/server",
            "data_path": self.folder / "test.npz",
        }
        return fedglad.distill(out=self.folder / out, **toy.applying(sites.OPTIONS | server | options))


@pytest.fixture
def federation(tmp_path, monkeypatch):
    federation = Federation(tmp_path)
    monkeypatch.setattr(coordinator, "open_hub", lambda keys: contextlib.nullcontext(federation))
    monkeypatch.setattr(coordinator, "find_nginx", str)
    return federation


def test_silos_fit_and_validate_the_set_as_local_clients_do(federation):
    local = fedglad.distill(
        out=federation.folder / "local", **federation.local, **sites.OPTIONS | {"objective": "ridge"}
    )
    remote = federation.open().run(objective="ridge")
    assert remote.summary["synthetic_set"]["fit"] == local.summary["synthetic_set"]["fit"]
    assert max(remote.summary["synthetic_set"]["fit"]["validation"]) > 0.5
    torch.testing.assert_close(*map(sites.models_and_images, (remote.folder, local.folder)), rtol=0, atol=0)
    assert not (remote.folder / "sets/real.safetensors").exists()


def test_a_resumed_run_with_restarted_silos_equals_the_local_one(federation, monkeypatch):
    options = {"method": "fedaf", "rounds": 2, "keep_latents": True}
    local = fedglad.distill(
        out=federation.folder / "local", **federation.local, **toy.applying(sites.OPTIONS | options)
    )
    turns, take_turn = [], ClientHalf.take_turn
    monkeypatch.setattr(ClientHalf, "take_turn", lambda *turn: turns.append(1) or take_turn(*turn))

    def interrupt(reply):
        if len(turns) == 6:
            raise KeyboardInterrupt
        return reply

    federation.tamper_reply = interrupt
    with pytest.raises(KeyboardInterrupt):
        federation.open().run(**options)
    federation.open().tamper_reply = lambda reply: reply
    resumed = fedglad.distill(out=federation.folder / "run", resume=True)
    assert len(turns) == 8
    torch.testing.assert_close(*map(sites.models_and_images, (resumed.folder, local.folder)), rtol=0, atol=0)


@pytest.mark.parametrize("stage", ["clients", "evaluation"])
def test_silos_follow_the_runs_sparsity(federation, stage):
    options = {"rounds": 1, "space": "p", "eval_mode": "S", "keep": 0.5, "sparse_in": stage}
    local = fedglad.distill(
        out=federation.folder / "local", **federation.local, **toy.applying(sites.OPTIONS | options)
    )
    distant = federation.open().run(**options)
    torch.testing.assert_close(*map(sites.models_and_images, (distant.folder, local.folder)), rtol=0, atol=0)


def test_a_silo_keeps_a_generator_that_saw_its_images_out_of_private_runs(federation):
    path, generator = federation.folder / "g.safetensors", stylegan_xl.create("compact", channels=4)
    for site in federation.open().sites.values():
        one_image = site.dataset.originals.fingerprints(ignore)[:1]
        generator.provenance = generator.provenance.after("public", one_image)
    stylegan_xl.save(generator, path)
    federation.open(generator=str(path), generator_is_public=True, **DECLARED)
    with pytest.raises(fedglad.RunError, match="its operator can see why"):
        federation.run(generator=str(path), epsilon=2)
    assert sum("was trained on 1 of the clients'" in text for text in federation.said) == 2
    assert not any(b"trained on" in reply for reply in federation.heard)


def test_a_ceiling_covers_every_run(federation):
    first = federation.open(epsilon=3, **DECLARED).run(**PRIVATE | {"epsilon": 2.4})
    spent = federation.sites["north"].state.ledger.epsilon(1e-5)
    assert 2.3 < spent == first.summary["privacy"]["epsilon"] <= 2.4
    with pytest.raises(
        fedglad.RunError, match="silo south: it refuses a run that would pass its privacy ceiling"
    ):
        federation.open(epsilon=3, **DECLARED).run("second", **PRIVATE)
    assert federation.sites["north"].state.ledger.epsilon(1e-5) == spent
    assert not (federation.folder / "second").exists()
    for options, message in (({}, "cannot be lifted"), ({"epsilon": 30, **DECLARED}, "cannot change")):
        with pytest.raises(fedglad.InputError, match=message):
            federation.open(**options)
    (federation.folder / "north/ledger.json").unlink()
    with pytest.raises(fedglad.InputError, match="is missing"):
        federation.open(epsilon=3, **DECLARED)


@pytest.mark.parametrize(
    ("own", "asked", "refusal"),
    [
        ({"epsilon": 3, **DECLARED}, {}, "runs without --epsilon"),
        ({"epsilon": 1, **DECLARED}, PRIVATE, "a run that would pass its privacy ceiling"),
        ({}, {"pix_init": "real", "space": "p"}, "to start from real images"),
        ({"res": 32}, PRIVATE, "private runs until its operator declares --examples, --classes"),
        ({"privacy": True}, {}, "runs without --epsilon"),
        ({"epsilon": 3, **DECLARED}, PRIVATE | {"delta": 0.02}, "a --delta of 1 / 60 or more"),
        ({"res": 64}, {}, "images of 32 px"),
        ({"classes": ["0", "1", "2", "rare"]}, {}, "a list of classes"),
    ],
)
def test_refusals(own, asked, refusal, federation):
    with pytest.raises(fedglad.RunError, match=f"silo north: it refuses {refusal}"):
        federation.open(**own).run(**asked)


@pytest.mark.parametrize(
    ("terms", "settings", "refusal"),
    [
        ({}, {"method": "os:system"}, "plug-ins"),
        ({}, {"data_path": "other.npz"}, "settings that it does not know"),
        ({}, {"OUT": "elsewhere"}, "settings that it does not know"),
        ({"generator": "cifar10"}, {}, "a trained generator"),
        ({"run": "../elsewhere"}, {}, "its operator can see why"),
    ],
)
def test_a_server_cannot_name_code_or_files(terms, settings, refusal, federation):
    def tamper(message):
        values = Record.decode(message).values
        values["terms"] |= terms | {"settings": values["terms"]["settings"] | settings}
        return Record(values=values).encode()

    federation.tamper_request = tamper
    with pytest.raises(fedglad.RunError, match=refusal):
        federation.open().run(space="p")


def test_an_errors_text_stays_at_its_site(federation, monkeypatch):
    honest = FedAvg.client
    monkeypatch.setattr(
        FedAvg, "client", lambda self, turn: {}["patient 17"] if turn.client else honest(self, turn)
    )
    (absence,) = federation.open().run(method="fedavg").summary["left_out"]
    assert absence["reason"] == "it failed; its operator can see why"
    assert not any(b"patient 17" in reply for reply in federation.heard)
    assert any("patient 17" in text for text in federation.said)


def with_upload(change):
    return lambda record: (record | change(record.section("upload")).under("upload")).encode()


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda record: pickle.dumps(record.values), "damaged"),
        (lambda record: Reply().record().encode(), "no upload"),
        (lambda record: Reply(absence="\x1b[2Jgone").record().encode(), "?[2Jgone"),
        (lambda record: bytes(40_000_000), "exceeds --max-upload"),
        (with_upload(lambda upload: upload._map(lambda x: x / 0)), "NaN or infinite"),
        (with_upload(lambda upload: upload | Record(values={"labels": [9]})), "unknown labels"),
    ],
)
def test_the_server_checks_what_a_silo_sends(spoil, reason, federation):
    federation.tamper_reply = lambda reply: spoil(record) if (record := Record.decode(reply)).parts else reply
    (absence,) = federation.open().run(space="p", max_upload=1).summary["left_out"]
    assert absence["name"] == "silo south"
    assert reason in absence["reason"]


def test_keys_are_private_and_never_overwritten(tmp_path):
    def keys(*words):
        return CliRunner().invoke(main, ["silo", "keys", "--out", str(tmp_path / "keys"), *words])

    for words in (["a", "--address=no port"], ["a", "A", "--address=h:1"], ["../a", "--address=h:1"]):
        assert keys(*words).exit_code == 2
    assert keys("b", "a", "--address", "localhost:8443").exit_code == 0
    assert "never overwritten" in keys("c", "--address", "localhost:8443").stderr
    server = ServerKeys.read(tmp_path / "keys/server")
    assert (list(server.silos), str(server.listen)) == (["a", "b"], "127.0.0.1:8443")
    secrets = sorted(path.relative_to(tmp_path / "keys").as_posix() for path in tmp_path.rglob("*.key"))
    assert secrets == ["a/silo.key", "b/silo.key", "server/server.key"]
    assert {path.stat().st_mode & 0o777 for path in tmp_path.rglob("*.key")} == {0o600}
    with pytest.raises(fedglad.InputError, match=r"has no server\.toml"):
        ServerKeys.read(tmp_path / "keys/a")


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("", "Give --epsilon E, .* or --no-privacy"),
        ("--delta 1e-6", "Give --epsilon E, .* or --no-privacy"),
        ("--no-privacy --delta 1e-6", "takes no --epsilon or --delta"),
        ("--no-privacy --examples 1000000000", "far from this site's 80 images"),
        ("--no-privacy --examples 39", "far from this site's 80 images"),
        ("--epsilon 3 --delta 0.01 --examples 100 --classes 0 1 2 --res 32", "below 1 / 100"),
    ],
)
def test_a_silo_does_not_start_on_unsafe_terms(flags, reason, federation):
    places = {"keys": "keys/north", "state": "state", "data-path": "north.npz"}
    words = [f"--{name}={federation.folder / place}" for name, place in places.items()]
    result = CliRunner().invoke(main, ["silo", *words, *flags.split()])
    assert result.exit_code == 2
    assert re.search(reason, result.stderr)
    assert not (federation.folder / "state/ledger.json").exists()


def test_a_silo_uses_only_its_own_copy_of_the_backbone(federation):
    servers, same, other = (
        tiny_backbone(federation.folder / name, seed=seed) for name, seed in (("a", 0), ("b", 0), ("c", 1))
    )
    options = {"method": "fedavg", "backbone": servers, "width": None}
    for own, reason in (((), "has given no --backbone"), (other, "its own have other weights")):
        with pytest.raises(fedglad.FedgladError, match=rf"(?s)north.*refuses the backbone \./a .*{reason}"):
            federation.open(backbone=own).run(**options)

    local = fedglad.distill(
        out=federation.folder / "local", **federation.local, **toy.applying(sites.OPTIONS | options)
    )
    remote = federation.open(backbone=[other, same]).run(**options)
    torch.testing.assert_close(*map(sites.models_and_images, (remote.folder, local.folder)), rtol=0, atol=0)
    assert federation.sites["north"]._session.plan.settings.network.backbone == (same,)


def with_own_tests(federation):
    """Gives each site half of some further images as its test split."""
    images, labels = toy.arrays()[1]
    for k, path in enumerate(federation.local["client_dirs"]):
        own = dict(np.load(path))
        np.savez(
            path, x_train=own["images"], y_train=own["labels"], x_test=images[k::2, 0], y_test=labels[k::2]
        )
    return federation


def test_silos_score_as_local_sites_do(federation):
    options = {"eval_mode": "S"}
    paths = with_own_tests(federation).local["client_dirs"]
    local = fedglad.distill(
        out=federation.folder / "local", client_dirs=paths, **toy.applying(sites.OPTIONS | options)
    )
    for site in local.summary["sites"].values():
        del site["random_real"]
    assert federation.open().run(**options).summary["sites"] == local.summary["sites"]


def test_a_held_out_silo_only_scores(federation):
    summary = with_own_tests(federation).open().run(method="fedavg", held_out="south").summary
    assert summary["sites"]["south"]["held_out"] and "global" in summary["sites"]["south"]
    assert sum("answered with" in text for text in federation.said) == 1
    with pytest.raises(InputError, match="not one of the sites"):
        federation.run("other", held_out="east")


def test_in_a_private_run_scores_stay_at_the_silo(federation):
    summary = with_own_tests(federation).open(epsilon=10, **DECLARED).run(**PRIVATE).summary
    assert summary["sites"] == {"north": {"held_out": False}, "south": {"held_out": False}}
    assert not any(b"accuracy" in reply for reply in federation.heard)
    assert sum("so these stay here" in text for text in federation.said) == 2


SUMS = {"method": "sums", "space": "p", "ipc": 1, "iterations": 1, "eval_mode": "none"}


def run_sums(federation, out, **options):
    server = {"engine": "flower", "keys": federation.folder / "keys/server"}
    test = federation.folder / "test.npz"
    return fedglad.distill(out=federation.folder / out, data_path=test, **server, **SUMS, **options)


def test_silos_send_the_sums_that_local_clients_do(federation):
    tiny = tiny_backbone(federation.folder / "tiny")
    local = fedglad.distill(out=federation.folder / "local", **federation.local, **SUMS, backbone=tiny)
    remote = run_sums(federation.open(backbone=tiny), "run", backbone=tiny)
    torch.testing.assert_close(*map(sites.models_and_images, (remote.folder, local.folder)), rtol=0, atol=0)


@pytest.mark.parametrize("examples", [40, 80])
def test_private_sums_do_not_rest_on_the_stated_size(federation, examples):
    """North holds 80 and south 40, so one of them is off by a factor of 2."""
    summary = run_sums(
        federation.open(epsilon=1000, **DECLARED | {"examples": examples}), "run", epsilon=500
    ).summary
    assert (summary["left_out"], summary["synthetic_images"]) == ([], 3)
    assert summary["global_accuracy"] > 0.7
    assert 495 < summary["privacy"]["epsilon"] == federation.sites["south"].state.ledger.epsilon(1e-5) <= 500
