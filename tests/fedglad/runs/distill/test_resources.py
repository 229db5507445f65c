"""What a run needs of its machine, and what --dry-run says that it will."""

import gc
from functools import partial

import pytest
import torch

from fedglad.data.loading import load_test_data
from fedglad.events import ignore
from fedglad.federation.engines.local import LocalEngine
from fedglad.federation.workload import Probe
from fedglad.runs.distill import estimate as estimating
from fedglad.runs.distill.estimate import estimate
from fedglad.runs.distill.plan import plan_for
from fedglad.training.private import PrivateGradient
from fedglad_kernels import selection
from tests.fedglad import toy


def live_bytes():
    tensors = [found for found in gc.get_objects() if issubclass(type(found), torch.Tensor)]
    storages = (tensor.untyped_storage() for tensor in tensors if torch._C._has_storage(tensor))
    return sum({storage._cdata: storage.nbytes() for storage in storages}.values())


def test_fifty_clients_leave_nothing_in_memory_but_their_uploads(tmp_path, monkeypatch):
    monkeypatch.setattr(toy, "arrays", partial(toy.arrays, 220))
    plan = toy.plan(nworkers=50, beta=None, bias=1.0, space="p", ipc=1, iterations=1, targets=1)
    exchange, growth = LocalEngine.exchange, []

    def weighed(*arguments):
        gc.collect()
        before = live_bytes()
        uploads = exchange(*arguments)
        growth.append((live_bytes() - before) / sum(upload.nbytes for upload in uploads))
        return uploads

    monkeypatch.setattr(LocalEngine, "exchange", weighed)
    (outcome,) = toy.rounds(plan, tmp_path)
    assert len(outcome.clients) == 50
    assert len(outcome.state.pool) > 25
    assert growth == [pytest.approx(1, abs=0.1)]


def test_a_run_needs_neither_a_compiler_nor_ninja(tmp_path, monkeypatch):
    for name in ("CXX", "STYLEGAN_XL_BACKEND"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(selection, "_first_failures", {})
    result = toy.distill(tmp_path, ipc=1, nworkers=1, iterations=1, start_steps=1)
    assert result.summary["backend"] == "torch"
    assert len(result.images) == 3


@pytest.fixture
def each_step_takes_a_second(monkeypatch):
    monkeypatch.setattr(Probe, "alone", lambda probe, work: (work(), 1.0)[1])


@pytest.mark.usefixtures("each_step_takes_a_second")
def test_the_estimate_times_private_steps_and_counts_whole_lots(monkeypatch):
    lots, accumulate = [], PrivateGradient.accumulate
    monkeypatch.setattr(
        PrivateGradient, "accumulate", lambda *step: lots.append(len(step[1])) or accumulate(*step)
    )
    plan = toy.plan(method="fedavg", epsilon=5, lot_size=50, nworkers=1, rounds=2)
    assert estimate(plan).seconds == {"local training": pytest.approx(2 * 3)}  # 120 examples take 3 lots
    assert lots == [50]


@pytest.mark.usefixtures("each_step_takes_a_second")
def test_the_estimate_of_a_shared_sets_upload_is_what_a_run_sends(tmp_path):
    plan = toy.plan(objective="ridge", rounds=2, iterations=5, distil_every=0)
    assert estimate(plan).upload_bytes == pytest.approx(
        toy.rounds(plan, tmp_path)[-1].total_upload_bytes, rel=0.05
    )


@pytest.mark.usefixtures("each_step_takes_a_second")
@pytest.mark.parametrize("options", [{"objective": "ridge"}, {"objective": "dm"}, {"method": "fedavg"}])
def test_a_server_with_only_test_data_estimates_what_one_with_all_the_data_does(options):
    local = toy.plan(beta=None, bias=1 / 3, **options)
    dataset = load_test_data(local.settings.data, ignore, (), toy.PythonData(toy.datasets()[2]))
    remote = estimate(plan_for(local.settings, dataset, [], local.context.client_sizes, ignore))
    assert remote.upload_bytes == pytest.approx(estimate(local).upload_bytes, rel=0.05)
    assert remote.seconds == pytest.approx(estimate(local).seconds, rel=0.05)
    assert "the sites' work" in str(remote)


def test_the_estimate_has_room_for_the_process_and_every_upload(monkeypatch):
    monkeypatch.setattr(estimating, "peak_bytes", lambda device: 1e9)
    found = estimate(toy.plan(method="fedavg"))
    assert found.memory_bytes == 1e9 + found.upload_bytes
