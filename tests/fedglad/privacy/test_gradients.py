import math

import pytest
import torch
from torch import nn

from fedglad.core.errors import InputError
from fedglad.models.adapter import Adapted
from fedglad.models.build import build_model
from fedglad.models.names import ModelSpec
from fedglad.privacy.clipping import clip
from fedglad.privacy.gradients import ExampleGradients, Gradients
from fedglad.privacy.layers import check_apart, repair
from fedglad.privacy.rules import Outer
from tests.fedglad.privacy.reference import clipped, gradient_rows

SHAPE = (3, 32, 32)
LABELS = ["ConvNet-w8", "AlexNet-w8", "ResNet18-w4", "ResNet20-w4", "ViT-w16-d2", "CNN-w4", "FF-w8"]


def network_of(label, norm="auto"):
    named = ModelSpec.parse(label)
    spec = ModelSpec(named.name, named.width, named.depth, norm)
    return build_model(spec, SHAPE, 4, torch.Generator().manual_seed(0))


def batch(count, seed=0):
    draws = torch.Generator().manual_seed(seed)
    return torch.randn(count, *SHAPE, generator=draws), torch.randint(4, (count,), generator=draws)


def flat(parts):
    return torch.cat([part.flatten() for part in parts])


def assert_as_a_loop(network):
    images, targets = batch(5)
    rows = gradient_rows(network, images, targets)
    bound = float(rows.norm(dim=1).median())
    each = ExampleGradients(network, SHAPE)
    gradients = each(images, targets)
    torch.testing.assert_close(gradients.norms(), rows.norm(dim=1), rtol=2e-3, atol=0)
    assert (gradients.clipped_rows(bound) - clipped(rows, bound)).norm() < 1e-2 * bound
    assert (flat(gradients.clipped_sum(bound)) - clipped(rows, bound).sum(0)).norm() < 1e-2 * bound
    assert all(parameter.grad is None for parameter in network.parameters())
    return each


@pytest.mark.parametrize(
    ("label", "norm"),
    [(label, "auto") for label in LABELS] + [("ConvNet-w8", "none"), ("ResNet18-w4", "none")],
)
def test_the_quick_route_gives_what_a_loop_gives(label, norm):
    each = assert_as_a_loop(network_of(label, norm))
    assert (each.batched, each.fused) == (True, not label.startswith("ViT"))


class Reused(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.twice, self.last = (
            nn.Conv2d(3, 6, 3, 4, 2, 2, groups=3),
            nn.Linear(6, 6),
            nn.Linear(6, 4),
        )

    def forward(self, x):
        return self.last(self.twice(self.twice(self.conv(x).relu_().mean((2, 3))).tanh()))


class Scaled(Reused):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, x):
        return super().forward(x * self.scale)


class Mixing(Reused):
    def forward(self, x):
        return super().forward(x + x.mean(0))


@pytest.mark.parametrize(("module", "batched"), [(Reused, True), (Scaled, False), (Mixing, False)])
def test_unusual_networks_are_right_too_if_need_be_one_example_at_a_time(module, batched):
    torch.manual_seed(0)
    assert assert_as_a_loop(Adapted(module())).batched == batched


@pytest.mark.parametrize("label", LABELS)
def test_one_example_moves_the_sum_by_at_most_the_bound(label):
    each = ExampleGradients(network_of(label), SHAPE)
    for seed, scale in enumerate((1, 0, 1e4, 1e30, math.nan, math.inf)):
        images, targets = batch(4, seed)
        images[seed % 4] *= scale
        others, bound = torch.arange(4) != seed % 4, 0.02 * (seed + 1)
        with_it = flat(each(images, targets).clipped_sum(bound))
        change = (with_it - flat(each(images[others], targets[others]).clipped_sum(bound))).norm()
        assert change <= bound * (1.001 if math.isfinite(scale) else 0.001)
        assert scale != 1 or change >= 0.999 * bound


def test_rows_are_clipped_and_those_that_are_not_finite_count_as_zero():
    rows = torch.tensor([[3.0, 4.0], [0.3, 0.4], [0, 0], [math.nan, 1], [math.inf, 1], [1e38, 1e38]])
    torch.testing.assert_close(clip(rows, 1), torch.tensor([[0.6, 0.8], [0.3, 0.4], *[[0, 0]] * 4]))


def test_batch_norm_is_refused_until_it_is_repaired():
    network = network_of("ConvNet-w8", "batch")
    with pytest.raises(InputError, match="BatchNorm2d"):
        ExampleGradients(network, SHAPE)
    assert (repair(network), repair(network)) == (3, 0)
    assert assert_as_a_loop(network).batched


def test_a_tiny_factor_beside_a_huge_one_is_clipped_too():
    gradients = Gradients([Outer(torch.full((1, 10), 1e-23), torch.full((1, 4), 1e18))])
    assert gradients.clipped_sum(1e-6)[0].double().norm() <= 1e-6


class MixingInTraining(Reused):
    def forward(self, x):
        return super().forward(x - x.detach().mean(0) if self.training else x)


class Remembering(Reused):
    def __init__(self):
        super().__init__()
        self.register_buffer("brightest", torch.zeros(()))

    def forward(self, x):
        self.brightest.copy_(x.max())
        return super().forward(x)


@pytest.mark.parametrize("module", [Mixing, MixingInTraining, Remembering])
def test_a_network_that_lets_examples_out_with_no_telltale_layer_is_refused(module):
    with pytest.raises(InputError, match="mixes a batch's examples"):
        check_apart(Adapted(module()), SHAPE)


@pytest.mark.parametrize("label", LABELS)
def test_our_networks_keep_examples_apart(label):
    check_apart(network_of(label), SHAPE)
