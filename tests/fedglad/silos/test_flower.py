"""A real SuperLink, nginx and three silos on loopback. One run serves every test."""

import http.client
import os
import ssl
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import psutil
import pytest
import torch

import fedglad
from fedglad.core.errors import InputError
from fedglad.events import Measurement
from fedglad.federation.methods.fedglad import FedGlad
from tests.fedglad.silos import sites

pytest.importorskip("cryptography", reason="needs the flower extra")

from fedglad.silos.keys import Address, make_keys
from fedglad.silos.processes import QUIET_FLOWER, free_port, require_flower
from fedglad.silos.proxy import find_nginx

OPTIONS = sites.OPTIONS | {"rounds": 3, "keep_latents": True, "eval_mode": "S"}
SILO = (sys.executable, "-m", "fedglad", "silo", "--no-privacy")
GUARDED = (
    "/v1/control/start-run",
    "/v1/control/register-node",
    "/v1/runtime/acquire-task",
    "/v1/fleet/../control/list-nodes",
)


def status(port, authority, path):
    connection = http.client.HTTPSConnection(
        "127.0.0.1", port, context=ssl.create_default_context(cafile=authority)
    )
    connection.request("POST", path, b"", {"content-type": "application/protobuf"})
    code = connection.getresponse().status
    connection.close()
    return code


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    try:
        require_flower()
        find_nginx()
    except InputError as error:
        pytest.skip(str(error))
    folder, port, silos = tmp_path_factory.mktemp("flower"), free_port(), {}
    seen = SimpleNamespace(folder=folder, local=sites.write_data(folder))
    make_keys(folder / "keys", Address("127.0.0.1", port), ["north", "south", "stranger"])
    (folder / "keys/server/silos/stranger.pub").unlink()
    before = set(psutil.Process().children(recursive=True))

    def after_round(event):
        if not (isinstance(event, Measurement) and event.name == "round" and event.values["round"] == 2):
            return
        end = time.monotonic() + 300
        while "turned" not in (folder / "stranger.log").read_text() and time.monotonic() < end:
            time.sleep(0.1)
        seen.statuses = [status(port, folder / "keys/north/ca.crt", path) for path in GUARDED]
        seen.processes, seen.hosts, seen.environments = (
            set(psutil.Process().children(recursive=True)) - before,
            set(),
            [],
        )
        for process in seen.processes:
            with suppress(psutil.Error):
                seen.hosts |= {one.laddr.ip for one in process.net_connections()}
                if "flower-super" in " ".join(process.cmdline()):
                    seen.environments.append(process.environ())
        silos["south"].kill()

    with ExitStack() as stack:
        for name, data in (("north", "north"), ("south", "south"), ("stranger", "north")):
            flags = {
                "keys": f"keys/{name}",
                "state": f"{name}-state",
                "data-path": f"{data}.npz",
                "device": "cpu",
            }
            log = stack.enter_context((folder / f"{name}.log").open("w"))
            silos[name] = stack.enter_context(
                subprocess.Popen(
                    [*SILO, *(f"--{k}={v}" for k, v in flags.items())],
                    cwd=folder,
                    env=os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())},
                    stdout=log,
                    stderr=log,
                )
            )
            stack.callback(silos[name].terminate)
        server = {"engine": "flower", "keys": folder / "keys/server", "data_path": folder / "test.npz"}
        seen.result = fedglad.distill(out=folder / "run", listener=after_round, **server, **OPTIONS)
    return seen


def test_the_result_is_the_local_engines_and_outlives_a_killed_silo(run, monkeypatch):
    honest = FedGlad.client
    monkeypatch.setattr(
        FedGlad,
        "client",
        lambda self, turn: 1 / 0 if (turn.request.round, turn.client) == (3, 1) else honest(self, turn),
    )
    local = fedglad.distill(out=run.folder / "local", **run.local, **OPTIONS)
    torch.testing.assert_close(
        *map(sites.models_and_images, (run.result.folder, local.folder)), rtol=0, atol=0
    )
    scores = [result.summary["evaluation"]["ConvNet-w8"] for result in (run.result, local)]
    assert scores[0]["synthetic"] == scores[1]["synthetic"]
    assert "random_real" not in scores[0]
    assert [(one["round"], one["name"]) for one in run.result.summary["left_out"]] == [(3, "silo south")]


def test_an_unregistered_silo_is_turned_away(run):
    assert "The server turned this silo away" in (run.folder / "stranger.log").read_text()
    assert not (run.folder / "stranger-state/runs").exists()


def test_only_the_fleet_path_is_open(run):
    assert run.statuses == [403] * len(GUARDED)


def test_a_silo_never_installs_the_servers_bundle(run):
    assert list((run.folder / "keys/server/work").rglob("fedglad_relay.py"))
    assert not list((run.folder / "north-state").rglob("*.py"))


def test_everything_is_quiet_on_loopback_and_ends(run):
    assert run.hosts == {"127.0.0.1"}
    assert run.environments
    assert all(environment.items() >= QUIET_FLOWER.items() for environment in run.environments)
    _, alive = psutil.wait_procs(run.processes, timeout=30)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []
