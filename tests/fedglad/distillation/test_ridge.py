from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from fedglad.core.seeds import Seed
from fedglad.distillation.client_data import Heads
from fedglad.distillation.distiller import Fit, start_latents
from fedglad.distillation.features.trained import POOL
from fedglad.distillation.latents import LatentOptimizer
from fedglad.distillation.objectives.ridge import RIDGE, Ridge, colour_spread, ridge_regression
from fedglad.distillation.source import Source
from fedglad.models.network import norm_layers
from fedglad.training.examples import ImageSet
from tests.fedglad import toy

ROWS = torch.arange(20, 120)  # class 0 has half as many as the others


def setting(sizes, **options):
    plan = toy.plan(**{"objective": "ridge", "space": "p", "batch_real": 1000} | options)
    source = Source(plan.training_data.subset(ROWS), 3, plan.context.compute)
    problem = replace(plan.method.problem(sizes, None, Seed(3)), source=source, clients=source)
    return plan, problem, *plan.training_data.batch(ROWS)


def loss_in_the_primal(network, pictures, labels, real, targets):
    """Ridge regression over the features, where the product solves over the images."""
    s, classes = network.embed(pictures).double(), labels.unique()
    centred, y = s - s.mean(0), (labels[:, None] == classes).double() - 1 / len(classes)
    damping = 0.3 * centred.square().sum() / len(s) + 1e-8
    weight = torch.linalg.solve(centred.T @ centred + damping * torch.eye(s.shape[1]), centred.T @ y)
    real, targets = real[known := torch.isin(targets, classes)], torch.searchsorted(classes, targets[known])
    logits = torch.e**2 * (network.embed(real).double() - s.mean(0)) @ weight + targets.bincount().log()
    x, shares = (
        network.embed(real).double(),
        (targets.bincount() / len(targets) / y.add(1 / len(classes)).sum(0))[y.argmax(1)],
    )
    variance, floor = x.var(0, correction=0), 1e-4 * x.var(0, correction=0).mean()
    own = sum(share * (row - shares.double() @ s) ** 2 for share, row in zip(shares, s, strict=True))
    errors = (shares.double() @ s - x.mean(0)) ** 2 + ((own + floor).sqrt() - (variance + floor).sqrt()) ** 2
    return F.cross_entropy(logits, targets) + 30 * errors.sum() / variance.sum()


@pytest.mark.parametrize("sizes", [{0: 2, 1: 2, 2: 2}, {0: 2, 2: 3}])
def test_the_gradient_through_the_head_is_that_of_the_whole_loss(sizes):
    _, problem, real, targets = setting(sizes)
    labels, objective = problem.picture_labels, Ridge(problem)
    pictures = torch.randn(len(labels), 1, 32, 32, generator=Seed(4).generator()).requires_grad_()
    objective.see(pictures.detach())
    for step in range(2):
        target = objective.measure(Seed(step), 0.5)
        whole = loss_in_the_primal(target.network, target.draw.apply(pictures), labels, real, targets)
        ours, theirs = (
            torch.autograd.grad(x, pictures)[0] for x in (target.score(pictures, slice(None)), whole)
        )
        assert (ours - theirs).norm() < 1e-2 * theirs.norm()


@pytest.mark.parametrize("space", [{}, {"space": "wp"}, {"space": "wp", "generator": "compact"}])
def test_a_fit_from_noise_lowers_the_loss_under_a_network_it_never_met(space):
    plan, problem, real, targets = setting(
        {0: 1, 1: 1, 2: 1}, iterations=16, pix_init="noise", lr_img=0.3, **space
    )
    renderer, network = plan.context.renderer, plan.context.fresh_network(Seed(9))
    latents = start_latents(problem, renderer)

    def loss():
        return loss_in_the_primal(network, renderer.render(latents), problem.picture_labels, real, targets)

    before = loss()
    Fit(problem, renderer, latents).run()
    assert loss() < 0.8 * before


def test_a_handful_of_examples_give_no_gradient():
    plan = toy.plan(space="p")
    heads = Heads([network := plan.context.fresh_network(Seed(0))], torch.zeros(1, 129, 3), torch.arange(3))
    assert network.classifier.in_features == 128
    for rows, answers in ((torch.arange(4).repeat(9), False), (torch.arange(5), True)):
        (gradient,) = Source(plan.training_data.subset(rows), 3, plan.context.compute).head_statistics(
            heads, 1, Seed(0)
        )
        assert bool(gradient.any()) == answers
    assert gradient[-1].tolist() == pytest.approx([-2 / 3, 1 / 3, 1 / 3, 1, 1])


def test_gradients_move_only_to_colours_that_the_pictures_have():
    axis = torch.tensor([0.6, 0.0, 0.8])
    pictures = torch.randn(4, 1, 8, 8, generator=Seed(0).generator()) * axis[:, None, None] + 0.5
    torch.testing.assert_close(colour_spread(pictures), torch.outer(axis, axis), atol=2e-3, rtol=0)


def test_novograd_steps_each_image_along_its_gradient_by_the_rate():
    latents, gradient = {"x": torch.zeros(2, 2)}, torch.tensor([[7.0, 1.0], [0.0, -0.02]])
    optimizer = LatentOptimizer(latents, {"x": 0.5}, "novograd")
    for _ in range(2):
        optimizer.begin_step(1)
        optimizer.update(slice(0, 2), {"x": gradient})
    torch.testing.assert_close(latents["x"], torch.tensor([[-1.4, -0.2], [0, 2**0.5]]))


def test_the_pool_takes_turns_learns_the_set_and_is_renewed():
    _, problem, real, targets = setting({0: 1})
    pictures, features, drawn = ImageSet(real[::20], targets[::20]), problem.networks, []
    for step in range(11 * POOL):
        drawn.append(features.draw(Seed(step), 0.5))
        features.learn(pictures, Seed(step))
    assert [bool(norm_layers(network)) for network in drawn[:POOL]].count(False) == 1
    assert [network is first for network, first in zip(drawn[-POOL:], drawn, strict=False)] == [False] + [
        True
    ] * 9
    assert torch.equal(drawn[1](pictures.images).argmax(1), pictures.labels)


@pytest.mark.parametrize("count", [4, 12])
def test_ridge_regression_minimises_its_loss_with_more_or_fewer_pictures_than_features(count):
    features, targets = torch.randn(count, 9, generator=torch.Generator().manual_seed(0)).split([7, 2], 1)
    weight = ridge_regression(features, targets)
    damping = RIDGE * features.square().sum(1).mean()
    assert (features.T @ (features @ weight - targets) + damping * weight).abs().max() < 1e-5
