import copy
import math

import pytest
import torch
import torch.nn.functional as F

from fedglad.config.distill import DistillSettings
from fedglad.config.names import METHODS
from fedglad.core.errors import InputError, RunError
from fedglad.core.records import Record
from fedglad.core.seeds import Seed
from fedglad.distillation.client_data import ClientData
from fedglad.distillation.source import Source
from fedglad.federation.averaging import average
from fedglad.federation.loop import sample_clients
from fedglad.federation.messages import Upload
from fedglad.federation.methods.fedaf import label_divergence, sliced_wasserstein
from fedglad.federation.methods.fedavg import FedAvg
from fedglad.federation.methods.fednova import effective_steps
from fedglad.federation.state import SERVER
from fedglad.training.trainer import Recipe, train
from tests.fedglad import toy

FULL_BATCH = {
    "batch_train": 1000,
    "momentum": 0.0,
    "reg": 0.0,
    "prior_shift": 0.0,
    "lr_net": 0.05,
    "beta": 0.5,
}


def descend(plan, client, steps, mu=0.0):
    """A client's weights after plain gradient descent."""
    start = plan.method.start().weights
    network = plan.context.network(start)
    images, labels = plan.training_data.batch(torch.from_numpy(plan.clients[client]))
    for _ in range(steps):
        network.zero_grad()
        F.cross_entropy(network(images), labels).backward()
        for name, weight in network.named_parameters():
            weight.data -= 0.05 * (weight.grad + mu * (weight.data - start[name]))
    return network.state_dict()


def record_uploads(plan, monkeypatch):
    uploads, client = [], plan.method.client

    def recording(turn):
        uploads.append((result := client(turn))[0])
        return result

    monkeypatch.setattr(plan.method, "client", recording)
    return uploads


def test_the_average_weighs_every_client_and_keeps_counters():
    def upload(examples, value):
        return Upload(0, examples, Record({"weights": {"w": torch.tensor(value), "count": torch.tensor(7)}}))

    assert average([upload(1, 8.0), upload(3, 4.0)], "weights") == {"w": 5.0, "count": 7}


@pytest.mark.parametrize(("method", "mu"), [("fedavg", 0.0), ("fedprox", 3.0)])
def test_a_round_equals_gradient_descent_and_arithmetic(method, mu, tmp_path):
    plan = toy.plan(method=method, mu=mu, local_epochs=3, **FULL_BATCH)
    share, (a, b) = len(plan.clients[0]) / 120, (descend(plan, client, 3, mu) for client in (0, 1))
    assert share != 0.5
    (outcome,) = toy.rounds(plan, tmp_path)
    expected = {name: share * a[name] + (1 - share) * b[name] for name in a}
    torch.testing.assert_close(outcome.state.weights, expected, atol=2e-4, rtol=0)
    assert outcome.upload_bytes == 2 * sum(tensor.nbytes for tensor in a.values())


def test_server_momentum_repeats_a_share_of_the_last_step(tmp_path):
    plans = [toy.plan(method="fedavg", rounds=2, server_momentum=share) for share in (0.0, 0.4)]
    (first, plain), (_, pushed) = (toy.rounds(plan, tmp_path / str(k)) for k, plan in enumerate(plans))
    start = plans[0].method.start().weights
    for name, weight in plain.state.weights.items():
        expected = weight + 0.4 * (first.state.weights[name] - start[name])
        torch.testing.assert_close(pushed.state.weights[name], expected)


def test_rates_fall_along_a_cosine_and_then_stay():
    context = toy.plan(rounds=5, schedule_rounds=3, final_rate=0.2, lr_net=1.0, lr_server=0.1).context
    assert [context.local_recipe(n).lr for n in range(1, 6)] == pytest.approx([1, 0.6, 0.2, 0.2, 0.2])
    assert context.server_recipe(2).lr == pytest.approx(0.06)


def test_a_client_shifts_its_logits_by_its_class_counts(tmp_path, monkeypatch):
    plan = toy.plan(method="fedavg", **FULL_BATCH | {"prior_shift": 1.0})
    uploads, network = record_uploads(plan, monkeypatch), plan.context.network(plan.method.start().weights)
    toy.rounds(plan, tmp_path)
    images, labels = plan.training_data.batch(torch.from_numpy(plan.clients[0]))
    F.cross_entropy(network(images) + (labels.bincount(minlength=3) + 1).log(), labels).backward()
    expected = {name: weight - 0.05 * weight.grad for name, weight in network.named_parameters()}
    torch.testing.assert_close(dict(uploads[0].parts["weights"]), expected, atol=1e-5, rtol=0)


def test_only_the_sampled_client_counts(tmp_path):
    plan = toy.plan(method="fedavg", nworkers=3, frac=0.3, seed=1, **FULL_BATCH)
    (outcome,) = toy.rounds(plan, tmp_path)
    (client,) = outcome.clients
    torch.testing.assert_close(outcome.state.weights, descend(plan, client, 1), atol=1e-4, rtol=0)


def test_sampling_reaches_everyone_and_never_nobody():
    rounds = [sample_clients(10, 0.3, Seed(0).at(number)) for number in range(30)]
    assert {len(set(clients)) for clients in rounds} == {3}
    assert {client for clients in rounds for client in clients} == set(range(10))
    assert len(sample_clients(10, 0.001, Seed(0))) == 1


def test_fednova_rescales_fedavgs_updates(tmp_path, monkeypatch):
    options = {"beta": 0.5, "batch_train": 8, "momentum": 0.0}
    plain = toy.plan(method="fedavg", **options)
    uploads, start = record_uploads(plain, monkeypatch), plain.method.start().weights
    toy.rounds(plain, tmp_path)
    shares = [len(indices) / 120 for indices in plain.clients]
    steps = [math.ceil(len(indices) / 8) for indices in plain.clients]
    assert steps[0] != steps[1]
    mean_steps = shares[0] * steps[0] + shares[1] * steps[1]
    expected = {
        name: weight
        + mean_steps
        * sum(shares[k] * (uploads[k].parts["weights"][name] - weight) / steps[k] for k in (0, 1))
        for name, weight in start.items()
    }
    torch.testing.assert_close(
        toy.rounds(toy.plan(method="fednova", **options), tmp_path)[0].state.weights, expected
    )


def test_fednovas_step_count_has_the_papers_closed_form():
    steps, rho = 12, 0.9
    expected = (steps - rho * (1 - rho**steps) / (1 - rho)) / (1 - rho)
    assert effective_steps(Recipe(epochs=3, batch_size=10, lr=0.1, momentum=rho), 40) == pytest.approx(
        expected
    )


@pytest.mark.parametrize("method", ["fedglad", "feddm", "feddg"])
def test_the_server_trains_on_the_pool_from_the_average_or_from_its_own_weights(method, tmp_path):
    plan = toy.plan(method=method, space="p")
    (outcome,) = toy.rounds(plan, tmp_path)
    averaged = toy.rounds(toy.plan(method="fedavg"), tmp_path)[0].state
    context, seed = plan.context, Seed(0).at("server", 1, "refine")
    network = context.network((averaged if method == "fedglad" else plan.method.start()).weights)
    seed = seed.at(context.model.label) if method == "feddg" else seed
    train(network, outcome.state.images, context.server_recipe(1), seed, context.compute, rate_flag="")
    torch.testing.assert_close(outcome.state.weights, network.state_dict())


@pytest.mark.parametrize(
    ("options", "parts"),
    [
        ({"method": "fedglad"}, {"weights", "images"}),
        ({"method": "fedglad", "layer": -1, "clamp": False}, {"weights", "latents"}),
        ({"method": "feddm"}, {"images"}),
        ({"method": "fedaf"}, {"targets", "images"}),
        ({"method": "feddg"}, {"weights"}),
        ({"learn_g": True}, {"weights", "images", "generator"}),
        ({"learn_g_after": True}, {"weights", "latents", "generator"}),
    ],
)
def test_what_leaves_a_client(options, parts, tmp_path, monkeypatch):
    monkeypatch.setattr(Source, "copies", ClientData.copies)  # a mean of so few may pass for a copy
    plan = toy.plan(**options)
    uploads = record_uploads(plan, monkeypatch)
    (outcome,) = toy.rounds(plan, tmp_path)
    assert {part for upload in uploads for part in upload.parts} == parts
    assert outcome.upload_bytes == sum(
        t.nbytes for u in uploads for part in u.parts.values() for t in part.values()
    )
    assert outcome.state.images.labels.tolist() == [0, 0, 1, 1, 2, 2] * 2


def test_an_undeclared_upload_stops_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(FedAvg, "client", lambda self, turn: (Record({"images": {}}), Record()))
    with pytest.raises(RunError, match="client 0: it sent images"):
        toy.rounds(toy.plan(method="fedavg"), tmp_path)


def test_the_averaged_generator_renders_the_latents(tmp_path, monkeypatch):
    plan = toy.plan(learn_g_after=True, lr_g=0.01)
    original = copy.deepcopy(plan.context.renderer.space.generator.state_dict())
    uploads = record_uploads(plan, monkeypatch)
    state = toy.rounds(plan, tmp_path)[0].state
    generator = plan.context.renderer.space.generator
    torch.testing.assert_close(generator.state_dict(), original, atol=0, rtol=0)

    share, (a, b) = len(plan.clients[0]) / 120, (upload.parts["generator"] for upload in uploads)
    assert any(not torch.equal(a[name], b[name]) for name in a)
    generator.load_state_dict({name: share * a[name] + (1 - share) * b[name] for name in a})
    expected = torch.cat([plan.context.renderer.render(upload.parts["latents"]) for upload in uploads])
    torch.testing.assert_close(state.images.images, expected, atol=1e-4, rtol=0)


def test_fedafs_terms_by_hand():
    a, b = torch.tensor([[0.0, 5.0], [2.0, 1.0]]), torch.tensor([[3.0, 1.0], [0.0, 2.0]])
    assert sliced_wasserstein(a, b, torch.eye(2)).item() == (0 + 1 + 0 + 9) / 4
    logits = 2 * torch.tensor([[0.8, 0.2], [0.8, 0.2]]).log()
    expected = (0.3 * math.log(0.8 / 0.5) - 0.3 * math.log(0.2 / 0.5)) / 2
    assert label_divergence(logits, torch.tensor([0, 0]), torch.full((2, 2), 0.5)).item() == pytest.approx(
        expected
    )


def test_fedaf_tells_each_client_the_class_mean_logits_of_all(tmp_path, monkeypatch):
    plan, requests = toy.plan(method="fedaf", space="p"), []
    client = plan.method.client
    monkeypatch.setattr(plan.method, "client", lambda turn: requests.append(turn.request) or client(turn))
    toy.rounds(plan, tmp_path)
    logits = plan.context.network(plan.method.start().weights)(plan.training_data.batch(torch.arange(120))[0])
    torch.testing.assert_close(requests[-1].content.parts["targets"]["logits"], logits.view(3, 40, 3).mean(1))


def test_feddg_trains_larger_models_across_rounds(tmp_path):
    first, second = toy.rounds(
        toy.plan(method="feddg", space="p", rounds=2, eval_mode="S,VGG11-w8"), tmp_path
    )
    assert list(second.state.models) == ["ConvNet-w8", "VGG11-w8"]
    before, after = (outcome.state.models["VGG11-w8"]["classifier.weight"] for outcome in (first, second))
    assert 0 < (after - before).norm() < 0.5 * before.norm()
    assert {origin.round for origin in second.state.origins} == {2}


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({"budget": 20}, [20, 20, 20]),
        ({"budget": 21, "pool": "all"}, [7, 14, 21]),
        ({"pool": "all"}, [12, 24, 36]),
        ({"budget": 9, "keep_latents": True}, [9, 9, 9]),
    ],
)
def test_the_pools_size_by_round(options, sizes, tmp_path):
    outcomes = toy.rounds(toy.plan(space="p", rounds=3, **options), tmp_path)
    assert [len(outcome.state.images) for outcome in outcomes] == sizes


@pytest.mark.parametrize("keep", [False, True])
def test_kept_latents_continue(keep, tmp_path):
    first, second = toy.rounds(
        toy.plan(rounds=2, iterations=0, pix_init="noise", keep_latents=keep), tmp_path
    )
    assert torch.equal(first.state.images.images, second.state.images.images) == keep


def test_feddg_can_distil_the_average_step_alone(tmp_path):
    state = toy.rounds(toy.plan(space="p", server_ipc=2, rounds=2, method="feddg"), tmp_path)[-1].state
    assert state.origins == list(state.latents) == [(2, SERVER)]
    assert state.images.labels.tolist() == [0, 0, 1, 1, 2, 2]


def test_scaffolds_second_round_equals_descent_on_corrected_gradients(tmp_path):
    plan = toy.plan(method="scaffold", rounds=2, final_rate=1.0, local_epochs=3, **FULL_BATCH)
    first, second = (outcome.state.weights for outcome in toy.rounds(plan, tmp_path))
    start, shares = plan.method.start().weights, [len(rows) / 120 for rows in plan.clients]
    own = [{name: (start[name] - x) / (3 * 0.05) for name, x in descend(plan, k, 3).items()} for k in (0, 1)]
    expected = dict.fromkeys(start, 0)
    for client, share in enumerate(shares):
        network = plan.context.network(first)
        images, labels = plan.training_data.batch(torch.from_numpy(plan.clients[client]))
        for _ in range(3):
            network.zero_grad()
            F.cross_entropy(network(images), labels).backward()
            for name, weight in network.named_parameters():
                common = shares[0] * own[0][name] + shares[1] * own[1][name]
                weight.data -= 0.05 * (weight.grad - own[client][name] + common)
        expected = {name: expected[name] + share * x for name, x in network.state_dict().items()}
    torch.testing.assert_close(second, expected, atol=5e-4, rtol=0)


@pytest.mark.parametrize(
    ("options", "objective", "ipc", "budget", "steps"),
    [
        ({}, "ridge", 10, None, 288),
        ({"budget": 50}, "ridge", None, 50, 288),
        ({"objective": "DM"}, "dm", None, 300, 40),
        ({"method": "feddm"}, "dm", None, 300, 40),
        ({"epsilon": 5, "method": "fedglad"}, "clusters", None, 300, 90),
    ],
)
def test_the_default_size_follows_the_objective(options, objective, ipc, budget, steps):
    found = DistillSettings.resolve(options)
    assert (found.objective, found.ipc, found.budget, found.iterations) == (objective, ipc, budget, steps)


@pytest.mark.parametrize("method", sorted(METHODS.entries.keys() - {"sums"}))
def test_clients_with_no_class_to_distil_still_take_part(method, tmp_path):
    plan = toy.plan(method=method, space="p", nworkers=8, beta=0.5, norm="batch", rounds=2)
    assert any(max(plan.source(client).class_counts()) < 10 for client in range(8))
    weights = toy.rounds(plan, tmp_path)[-1].state.weights
    assert all(tensor.isfinite().all() for tensor in weights.values())
    assert not torch.equal(weights["classifier.weight"], plan.method.start().weights["classifier.weight"])


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"method": "feddm", "objective": "mtt"}, "local training"),
        ({"objective": "mtt", "local_epochs": 0}, "--local-epochs"),
        ({"method": "feddm", "objective": "ridge"}, "--method fedglad"),
        ({"learn_labels": True}, "--objective ridge"),
        ({"objective": "dm", "features": "trained"}, "--features blend"),
        ({"objective": "ridge", "keep_latents": True}, "--keep-latents is for sets that clients fit"),
        ({"objective": "ridge", "budget": 2}, "at least 3"),
        ({"server_ipc": 2}, "give --ipc"),
        ({"space": "p", "learn_g": True}, "no generator"),
        ({"method": "feddg", "objective": "dm"}, "--objective mtt"),
        ({"method": "feddg", "space": "p", "pix_init": "real"}, "--pix-init noise"),
    ],
)
def test_impossible_methods_are_refused(options, remedy):
    with pytest.raises(InputError, match=remedy):
        toy.plan(**options)
