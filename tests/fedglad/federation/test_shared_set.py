"""The default method: one set, which the server fits to all clients' examples."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.utils.data import TensorDataset

import fedglad
from fedglad.config.distill import DistillSettings
from fedglad.core.errors import InputError
from fedglad.federation.methods import shared_set
from fedglad.federation.methods.fedglad import FedGlad
from fedglad.federation.methods.shared_set import MEASURE, VALIDATE, SharedSet
from fedglad.federation.state import SERVER
from fedglad.runs.reading import read_run
from tests.fedglad import toy
from tests.fedglad.finished import command

RIDGE = {"objective": "ridge", "distil_every": 0, "start_steps": 16, "iterations": 3}


def turns(plan, monkeypatch):
    """Each request, with the client and its upload."""
    seen, client = [], plan.method.client

    def recording(turn):
        seen.append((turn.request, turn.client, (result := client(turn))[0]))
        return result

    monkeypatch.setattr(plan.method, "client", recording)
    return seen


@pytest.mark.parametrize("beta", [0.3, 100])
def test_the_clients_gradients_add_up_to_that_of_all_the_data(beta, tmp_path, monkeypatch):
    plan, compared = toy.plan(**RIDGE, beta=beta, nworkers=3, batch_real=1000, space="p"), []
    whole, ask = toy.plan(nworkers=1, space="p").source(0), shared_set._Clients.head_statistics

    def comparing(self, heads, limit, seed):
        found = ask(self, heads, limit, seed)
        compared.extend(zip(found, whole.head_statistics(heads, limit, seed), strict=True))
        return found

    monkeypatch.setattr(shared_set._Clients, "head_statistics", comparing)
    toy.rounds(plan, tmp_path)
    assert len(compared) == 3 + 3  # the global model's last layer, and the set
    assert all((ours - theirs).norm() < 0.01 * theirs.norm() for ours, theirs in compared)


def test_a_client_sends_bytes_once_and_then_a_byte_for_each_gradient(tmp_path, monkeypatch):
    plan = toy.plan(**RIDGE, rounds=2)
    seen = turns(plan, monkeypatch)
    first, second = toy.rounds(plan, tmp_path)
    sent = {
        (request.round, part, x.dtype)
        for request, _, upload in seen
        for part in upload.parts
        for x in upload.parts[part].values()
    }
    assert sent == {
        (1, "weights", torch.float32),
        (1, "images", torch.uint8),
        (2, "weights", torch.float32),
        (2, "counts", torch.float32),
        (2, "statistics", torch.int8),
        (2, "statistics", torch.float32),
    }
    assert second.total_upload_bytes == sum(upload.nbytes for *_, upload in seen)
    assert (first.state.origins, second.state.origins) == ([(1, SERVER)], [(2, SERVER)])
    assert first.state.images.labels.tolist() == second.state.images.labels.tolist() == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize(
    ("scores", "kept"), [([0.5, 0.4, 0.3, 0.49], 0), ([0.1, 0.2, 0.6, 0.5], 2), ([0.1, 0.6, 0.5, 0.59], 3)]
)
def test_the_version_that_validates_best_is_kept_with_its_latents(scores, kept, tmp_path, monkeypatch):
    judged = []
    monkeypatch.setattr(
        SharedSet, "_score", lambda self, images, *_: scores[len(judged.append(images) or judged) - 1]
    )
    plan = toy.plan(**RIDGE, learn_g=True)
    state = toy.rounds(plan, tmp_path)[0].state
    assert state.extra.values["fit"] == {"steps": [0, 1, 2, 3], "validation": scores, "kept": kept}
    assert [torch.equal(one.images, state.images.images) for one in judged] == [k == kept for k in range(4)]
    rendered = plan.method.renderer(state.generator).render(*state.latents.values())
    torch.testing.assert_close(rendered, state.images.images)


def test_a_ruinous_rate_leaves_the_set_as_it_started(tmp_path):
    state = toy.rounds(toy.plan(**RIDGE | {"iterations": 6}, space="p", lr_img=50), tmp_path)[0].state
    assert state.extra.values["fit"]["kept"] == 0


def test_without_validation_data_clients_judge_on_examples_that_were_not_fitted(tmp_path, monkeypatch):
    train, _, test = toy.datasets()
    settings = DistillSettings.resolve(toy.options(**RIDGE, space="p", nworkers=1))
    plan = toy.make_plan(settings, toy.ignore, toy.PythonData((train, test)))
    seen = turns(plan, monkeypatch)
    toy.rounds(plan, tmp_path)
    counts = {
        request.exchange.name: upload.parts.get("counts", {}).get("classes") for request, _, upload in seen
    }
    assert counts["count"].tolist() == [37, 37, 37]
    assert counts[VALIDATE.name][1].tolist() == [3, 3, 3]
    assert MEASURE.name in counts


@pytest.mark.parametrize("options", [RIDGE, {"objective": "clusters"}, {"method": "feddm"}])
def test_six_images_stored_ten_times_are_never_distilled(options, tmp_path):
    (x, y), _, (x_test, y_test) = toy.arrays()
    rows = np.r_[np.tile(np.arange(6), 10), 40:120]
    np.savez(
        path := tmp_path / "data.npz", x_train=x[rows, 0], y_train=y[rows], x_test=x_test[:, 0], y_test=y_test
    )
    result = fedglad.distill(
        data_path=path, out=tmp_path / "run", **toy.applying(toy.options(**options, nworkers=1, space="p"))
    )
    assert (
        set(result.labels.tolist()) == set(read_run(result.folder, client=0).images.labels.tolist()) == {1, 2}
    )


def test_a_client_withholds_an_image_that_copies_an_example(tmp_path, monkeypatch):
    plan = toy.plan(space="p", nworkers=1, iterations=0)
    honest = toy.rounds(plan, tmp_path / "honest")[0].state.images
    means, example = type(plan.source(0)).mean_images, plan.training_data.batch(torch.tensor([7]))[0]
    monkeypatch.setattr(
        type(plan.source(0)), "mean_images", lambda *given: torch.cat([0.9 * example, means(*given)[1:]])
    )
    assert torch.equal(toy.rounds(plan, tmp_path / "copying")[0].state.images.images, honest.images[1:])


def test_storage_buys_more_latents_than_pixels():
    pixels, latents = (toy.plan(**RIDGE, storage=0.05, space=space).method for space in ("p", "wp"))
    assert (pixels.budget, pixels.stored_bytes(12)) == (12, 12 * 4 * 32 * 32)
    assert (latents.budget, latents.stored_bytes(15)) == (15, 15 * 4 * (3 * 16 * 16 + 4 * 4))
    assert (pixels.ipc, latents.ipc) == (4, 5)
    with pytest.raises(InputError, match=r"Give at least 0\.013"):
        toy.plan(**RIDGE, storage=0.01, space="p")


def test_learned_labels_and_a_learned_generator_are_exported_and_counted(tmp_path, made_from, monkeypatch):
    monkeypatch.setattr(SharedSet, "_score", lambda *_: 0.5)
    options = toy.options(**RIDGE, learn_labels=True, learn_g=True, eval_mode="S", rounds=2)
    result = fedglad.distill(data_path=made_from, out=tmp_path, **toy.applying(options))
    exported, _, *files = fedglad.export(tmp_path, latents=True)
    soft = torch.from_numpy(np.load(exported)["soft_labels"])[:, 0]
    assert torch.equal(soft.argmax(1), result.labels) and len(soft.amax(1).unique()) > 1
    torch.testing.assert_close(soft.sum(1), torch.ones(6))
    assert result.summary["evaluation"]["ConvNet-w8"].keys() >= {"hard_labels", "random_real"}
    parameters = sum(x.nbytes for file in files for x in load_file(file).values())
    assert result.summary["stored_bytes"] == parameters + soft.nbytes

    page = (tmp_path / "report.html").read_text()
    assert "step 3 was kept" in page and page.count('<td class="real"><img') == 3
    command("audit", tmp_path, "--out", tmp_path / "audit")
    pooled = result.summary["synthetic_set"]["condensed_from"]
    assert json.loads((tmp_path / "audit/audit.json").read_text())["synthetic_set"]["pictures"] == 6 + pooled


def test_a_fitting_round_asks_every_client(tmp_path):
    first, second = toy.rounds(toy.plan(**RIDGE, space="p", nworkers=3, frac=0.3, rounds=2), tmp_path)
    assert (len(first.clients), second.clients) == (1, [0, 1, 2])


def test_a_class_that_arrives_after_a_fit_joins_the_set(tmp_path, monkeypatch):
    (x, y), _, (x_test, y_test) = toy.arrays()
    sites = [TensorDataset(x[rows], y[rows]) for rows in (slice(80), slice(80, 120))]
    client = FedGlad.client
    monkeypatch.setattr(
        FedGlad,
        "client",
        lambda self, turn: 1 / 0 if (turn.client, turn.request.round) == (1, 1) else client(self, turn),
    )
    options = toy.options(**RIDGE | {"distil_every": 1}, space="p", rounds=2, nworkers=None, beta=None)
    result = fedglad.distill(
        clients=sites, dataset=TensorDataset(x_test, y_test), out=tmp_path, **toy.applying(options)
    )
    assert set(read_run(tmp_path, round=1).images.labels.tolist()) == {0, 1}
    assert set(result.labels.tolist()) == {0, 1, 2}


def test_a_fit_that_nothing_can_judge_is_not_made(tmp_path):
    (x, y), _, (x_test, y_test) = toy.arrays()
    data, events = (TensorDataset(x[::4], y[::4]), TensorDataset(x_test, y_test)), []
    options = toy.options(**RIDGE, space="p", nworkers=1, lr_img=1000, pix_init="real")
    result = fedglad.distill(dataset=data, out=tmp_path, listener=events.append, **toy.applying(options))
    assert result.summary["synthetic_set"]["fit"] is None
    assert "only the start of a fit" in str(events)
