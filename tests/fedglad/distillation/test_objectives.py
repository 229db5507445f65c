import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from fedglad.config.names import FEATURES, OBJECTIVES
from fedglad.core.meter import UNWATCHED
from fedglad.core.seeds import Seed
from fedglad.distillation.distiller import Fit, random_latents, start_latents
from fedglad.distillation.objectives.base import Trajectory
from fedglad.distillation.objectives.gradients import distance
from fedglad.distillation.objectives.means import margin_errors
from fedglad.distillation.source import Source
from scripts.textbook.client import matching_step
from tests.fedglad import toy

SIZES = {0: 2, 2: 3}
ALL = slice(0, 5)


def setting(**options):
    """A problem on all the toy data, with the real images beside it."""
    plan = toy.plan(**{"space": "p"} | options)
    context = plan.context
    source = Source(plan.training_data, context.classes, context.compute)
    start = context.fresh_network(Seed(1))
    end = copy.deepcopy(start)
    source.train(end, replace(context.local_recipe(1), lr=0.005), Seed(2), None, UNWATCHED)
    problem = plan.method.problem(SIZES, copy.deepcopy(end), Seed(3))
    problem = replace(problem, source=source, trajectory=Trajectory(start, end))
    objective = OBJECTIVES.load(plan.settings.objective)(problem)
    pictures = torch.randn(5, 1, 32, 32, generator=Seed(4).generator()).requires_grad_()
    return plan, problem, objective, pictures, *plan.training_data.batch(torch.arange(120))


def assert_same_loss(got, expected, pictures):
    assert got.item() == pytest.approx(expected.item(), rel=1e-3)
    ours, theirs = (torch.autograd.grad(loss, pictures, retain_graph=True)[0] for loss in (got, expected))
    assert (ours - theirs).norm() < 1e-2 * theirs.norm()


def test_dm_equals_a_loop_over_classes():
    _, problem, objective, pictures, real, labels = setting(objective="dm", augment_matching=True)
    target = objective.measure(Seed(5), 0.5)
    expected = 0
    for cell, label in enumerate(SIZES):
        sides = real[labels == label], pictures[problem.picture_labels == label]
        seen = [target.draw.apply(side, torch.full((len(side),), cell)) for side in sides]
        means = [target.network.embed(side).mean(0) for side in seen]
        expected = expected + (means[0] - means[1]).square().sum()
    assert_same_loss(target.score(pictures, ALL), expected, pictures)


def test_groups_equals_a_loop_over_groups():
    _, problem, objective, pictures, real, _ = setting()
    target, cells = objective.measure(Seed(5), 0.5), problem.by_group.cells
    means = torch.stack([target.network.embed(real[rows]).mean(0) for rows in cells.members])
    expected = (target.network.embed(pictures) - means).square().sum()
    mean_images = torch.stack([real[rows].mean(0) for rows in cells.members])
    expected = expected + 0.1 * means.shape[1] * F.avg_pool2d(pictures - mean_images, 4).square().sum() / 64
    p = problem.networks.reference(pictures).softmax(1)[torch.arange(5), problem.picture_labels]
    expected = expected + 0.002 * means.shape[1] * F.smooth_l1_loss(
        p.logit(), torch.full((5,), 2.5), reduction="sum"
    )
    assert_same_loss(target.score(pictures, ALL), expected, pictures)
    halves = target.score(pictures[:3], slice(0, 3)) + target.score(pictures[3:], slice(3, 5))
    assert_same_loss(halves, expected, pictures)


def test_margin_by_hand():
    logits = torch.tensor([[4.0, 0.0], [0.5, 0.0], [0.0, 1.0]])
    assert margin_errors(logits, torch.tensor([0, 0, 1]), 1.0).tolist() == [2.5, 0.125, 0.0]


def test_the_three_gradient_distances_by_hand():
    real = [torch.tensor([[1.0, 0.0], [0.0, 2.0]]), torch.tensor([2.0])]
    synthetic = [torch.tensor([[0.0, 3.0], [0.0, 4.0]]), torch.tensor([0.0])]
    assert distance(real, synthetic, "ours").item() == pytest.approx(1, abs=1e-5)
    assert distance(real, synthetic, "mse").item() == 1 + 9 + 4 + 4
    assert distance(real, synthetic, "cos").item() == pytest.approx(1 - 8 / 15, abs=1e-5)


@pytest.mark.parametrize("metric", ["ours", "mse", "cos"])
def test_dc_equals_a_loop_over_classes(metric):
    _, problem, objective, pictures, real, labels = setting(objective="dc", dis_metric=metric)
    target = objective.measure(Seed(5), 0.5)

    def gradient(images, label):
        loss = F.cross_entropy(target.network(images), torch.full((len(images),), label))
        return torch.autograd.grad(loss, list(target.network.parameters()), create_graph=True)

    expected = sum(
        distance(gradient(real[labels == c], c), gradient(pictures[problem.picture_labels == c], c), metric)
        for c in SIZES
    )
    assert_same_loss(target.score(pictures, ALL), expected, pictures)


def test_mtt_equals_unrolled_steps_whose_weights_are_constants():
    _, problem, objective, pictures, _, _ = setting(objective="mtt", syn_steps=3)
    network, step_size = problem.trajectory.start, torch.tensor(0.01, requires_grad=True)
    start = {name: weight.detach() for name, weight in network.named_parameters()}
    weights = start
    for _ in range(3):
        constants = {name: weight.detach().requires_grad_() for name, weight in weights.items()}
        loss = F.cross_entropy(
            torch.func.functional_call(network, constants, pictures), problem.picture_labels
        )
        gradients = torch.autograd.grad(loss, list(constants.values()), create_graph=True)
        weights = {name: weights[name] - step_size * g for name, g in zip(weights, gradients, strict=True)}
    end = problem.trajectory.end.state_dict()
    miss, length = (sum((side[name] - end[name]).square().sum() for name in end) for side in (weights, start))

    got = objective.measure(Seed(5), 0.5).score(pictures, ALL)

    assert_same_loss(got, miss / length, pictures)
    torch.testing.assert_close(
        torch.autograd.grad(got, objective.step_size),
        torch.autograd.grad(miss / length, step_size),
        rtol=1e-2,
        atol=0,
    )


def test_mtt_holds_one_steps_graph_at_a_time():
    def peak(steps):
        _, _, objective, pictures, _, _ = setting(objective="mtt", syn_steps=steps)
        live = [0, 0]

        class Saved:
            def __init__(self, tensor):
                self.tensor = tensor.detach()
                live[0] += tensor.nbytes
                live[1] = max(live)

            def __del__(self):
                live[0] -= self.tensor.nbytes

        with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
            objective.measure(Seed(5), 0.5).score(pictures, ALL)
        return live[1]

    assert peak(8) == peak(3) > 0


def test_mtts_step_size_is_learned_and_stays_positive():
    objective = setting(objective="mtt", lr_lr=1e-3)[2]
    objective.step_size.grad = torch.tensor(2.0)
    objective.after_step()
    assert objective.step_size.item() == pytest.approx(0.008)
    objective.step_size.grad = torch.tensor(1e6)
    objective.after_step()
    assert objective.step_size.item() > 0


@pytest.mark.parametrize("name", ["clusters", "dm", "dc", "mtt"])
@pytest.mark.parametrize("space", [{"space": "p"}, {"space": "wp"}, {"space": "wp", "layer": -1}])
def test_a_clients_objective_falls_in_every_space(name, space):
    plan, problem, objective, *_ = setting(objective=name, iterations=6, targets=1, pix_init="noise", **space)
    renderer = plan.context.renderer
    target, latents = objective.measure(problem.seed.at("target", 0), 0.5), start_latents(problem, renderer)
    before = target.score(renderer.render(latents).requires_grad_(), ALL).item()
    Fit(problem, renderer, latents).run()
    assert target.score(renderer.render(latents).requires_grad_(), ALL).item() < 0.9 * before


@pytest.mark.parametrize(("generator", "steps"), [("compact", 12), ("lean", 16)])
def test_latents_start_at_their_groups_mean_image(generator, steps):
    plan, problem, _, _, real, _ = setting(space="wp", generator=generator, start_steps=steps)
    renderer = plan.context.renderer
    means = torch.stack([real[rows].mean(0) for rows in problem.by_group.cells.members])
    assert (renderer.render(start_latents(problem, renderer)) - means).std() < 0.15 * means.std()


@pytest.mark.parametrize("kind", ["fresh", "perturbed", "shifted", "blend"])
def test_matching_networks(kind):
    context = toy.plan(space="p").context
    build = context.fresh_network
    drawn = FEATURES.load(kind)(context.settings, context.compute, build, build(Seed(1))).draw(Seed(2), 0.5)
    got, trained, fresh = (
        torch.nn.utils.parameters_to_vector(n.parameters()) for n in (drawn, build(Seed(1)), build(Seed(2)))
    )
    if kind == "perturbed":
        assert (got - trained).norm().item() == pytest.approx(5, rel=1e-4)
        assert F.cosine_similarity(got - trained, fresh, dim=0).abs() < 0.2
    else:
        shifted = trained + fresh * min(5 / fresh.norm(), 1)
        torch.testing.assert_close(
            got, {"fresh": fresh, "shifted": shifted, "blend": 0.75 * trained + 0.25 * fresh}[kind]
        )


def test_a_whole_step_equals_the_benchmarks_textbook_loop():
    plan = toy.plan(objective="dm", networks="fresh", augment_matching=True, clamp=False, sg_batch=4)
    renderer, source = plan.context.renderer, Source(plan.training_data, 3, plan.context.compute)
    problem = replace(plan.method.problem({0: 2, 1: 2, 2: 2}, None, Seed(0)), source=source)
    latents, gradients = random_latents(renderer, problem.image_labels, Seed(1)), []
    target = OBJECTIVES.load("dm")(problem).measure(Seed(2), 0.5)
    loss = renderer.backward(latents, target, lambda rows, chunk: gradients.append(chunk["f"]))

    w, f = latents["w"].requires_grad_(), latents["f"].permute(0, 3, 1, 2).requires_grad_()
    real = list(plan.training_data.batch(torch.arange(120))[0].chunk(3))
    expected = matching_step(renderer.space, w, f, real, target.network, target.draw, chunk=5)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-3)
    assert (torch.cat(gradients).permute(0, 3, 1, 2) - f.grad).norm() < 1e-2 * f.grad.norm()
