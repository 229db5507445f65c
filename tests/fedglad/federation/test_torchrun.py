"""Two real ranks on loopback. They start once, and carry out several runs."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fedglad
from fedglad.evaluation.evaluator import Evaluator
from fedglad.federation.methods.fedavg import FedAvg
from fedglad.federation.methods.fedglad import FedGlad
from tests.fedglad import toy

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")

OPTIONS = {"nworkers": 3, "rounds": 2, "keep_latents": True, "eval_mode": "S", "num_eval": 2}
OPTIONS |= {"keep": 0.8, "schedule": "linear", "sparse_in": ("clients", "evaluation")}


def each_rank(folder):
    rank, seen = int(os.environ["RANK"]), {"turns": 0, "trials": 0}

    def count(owner, name, key):
        original = getattr(owner, name)

        def counted(*arguments, **named):
            seen[key] += 1
            return original(*arguments, **named)

        setattr(owner, name, counted)

    def attempt(name, **options):
        try:
            seen[name] = fedglad.distill(
                **toy.options(**{"dataset": toy.datasets()} | options), out=folder / name
            ).summary
        except (fedglad.InputError, fedglad.RunError) as error:
            seen[name] = str(error)

    count(FedGlad, "client", "turns")
    count(Evaluator, "run_trial", "trials")
    attempt("spread", **OPTIONS)
    attempt("local", engine="local", **OPTIONS) if rank == 0 else None
    attempt("ridge", objective="ridge")
    attempt("ridge here", engine="local", objective="ridge") if rank == 0 else None
    attempt("private", method="fedavg", epsilon=50, lot_size=30)
    attempt("other data", dataset=toy.datasets()[:: 1 + rank])
    if rank == 1:
        FedAvg.client = lambda *_: 1 / 0
    attempt("crash", method="fedavg")
    (folder / f"{rank}.json").write_text(json.dumps(seen))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torchrun")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    done = subprocess.run(
        [sys.executable, "-m", *torchrun, "-m", "tests.fedglad.federation.test_torchrun", folder],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def test_the_result_is_the_local_engines(folder, ranks):
    spread, local = ranks[0]["spread"], ranks[0]["local"]
    assert (spread["engine"], local["engine"]) == ("torchrun", "local")
    assert spread | {"engine": "", "seconds": 0} == local | {"engine": "", "seconds": 0}
    assert torch.equal(*(torch.load(folder / name / "images_best.pt") for name in ("spread", "local")))
    assert ranks[1]["spread"] == spread


def test_a_set_that_the_server_fits_is_the_local_engines(folder, ranks):
    spread, local = ranks[0]["ridge"], ranks[0]["ridge here"]
    assert (spread["engine"], spread["synthetic_set"]) == ("torchrun", local["synthetic_set"])
    assert torch.equal(*(torch.load(folder / name / "images_best.pt") for name in ("ridge", "ridge here")))


def test_the_other_rank_takes_clients_and_evaluations(ranks):
    assert min(ranks[1]["turns"], ranks[1]["trials"]) > 0


def test_a_distant_client_is_charged_on_rank_0(ranks):
    assert all(45 < client["epsilon"] <= 50 for client in ranks[0]["private"]["privacy"]["clients"])


def test_a_rank_with_other_data_is_refused(ranks):
    assert "Rank 1 and rank 0 differ in their validation data" in ranks[0]["other data"]
    assert "Rank 0 stopped" in ranks[1]["other data"]


def test_a_crash_on_another_rank_leaves_that_client_out(ranks):
    (absence,) = ranks[0]["crash"]["left_out"]
    assert "ZeroDivisionError" in absence["reason"]


def test_the_engine_needs_its_launcher(tmp_path):
    with pytest.raises(fedglad.InputError, match="needs torchrun to start it"):
        toy.distill(tmp_path, engine="torchrun")


if __name__ == "__main__":
    each_rank(Path(sys.argv[1]))
