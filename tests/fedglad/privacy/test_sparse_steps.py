from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from fedglad.config.sparsity import Sparsity
from fedglad.models.adapter import Adapted
from fedglad.models.sparse import Backward
from fedglad.privacy.gradients import ExampleGradients
from fedglad.training.trainer import Trainer
from tests.fedglad.models.masked import masked
from tests.fedglad.privacy.reference import clipped, gradient_rows
from tests.fedglad.privacy.test_gradients import SHAPE, Reused, Scaled, batch, flat, network_of
from tests.fedglad.privacy.test_sgd import CPU, RECIPE, privacy, setting, weights

pytestmark = pytest.mark.usefixtures("narrow_layers_sliced")

RANDOM = replace(RECIPE, sparsity=Sparsity(keep=0.5, sparse_channels="random"))
NETWORKS = {
    "fused": lambda: network_of("ConvNet-w8"),
    "fused, with biases": lambda: network_of("ConvNet-w8", "none"),
    "strided": lambda: network_of("ResNet18-w4"),
    "stock layers": lambda: network_of("CNN-w4"),
    "grouped": lambda: Adapted(Reused()),
    "one at a time": lambda: Adapted(Scaled()),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_each_example_is_masked_alike_and_then_clipped(name):
    network, (images, targets), backward = NETWORKS[name](), batch(3), Backward(0.5, seed=7)
    rows = []
    for image, target in zip(images, targets, strict=True):
        with masked(network, backward):
            rows.append(gradient_rows(network, image[None], target[None])[0])
    rows = torch.stack(rows)
    bound = float(rows.norm(dim=1).median())
    gradients = ExampleGradients(network, SHAPE)(images, targets, None, backward.recording)
    torch.testing.assert_close(gradients.norms(), rows.norm(dim=1), rtol=2e-3, atol=0)
    assert (gradients.clipped_rows(bound) - clipped(rows, bound)).norm() < 1e-2 * bound
    assert (flat(gradients.clipped_sum(bound)) - clipped(rows, bound).sum(0)).norm() < 1e-2 * bound


def update(lot, keep=0.5, physical=64):
    network, examples = setting()
    before = weights(network)
    trainer = Trainer(network, examples, RANDOM, CPU, privacy=privacy(physical=physical))
    trainer.step(lot, 1.0, torch.Generator(), keep)
    return before - weights(network)


def test_a_lot_shares_its_channels_so_one_example_moves_the_sum_by_the_bound_at_most():
    lot = torch.arange(9)
    torch.testing.assert_close(update(lot, physical=2), update(lot), rtol=0, atol=1e-5)
    added = 10 * (update(lot, physical=2) - update(lot[1:], physical=2))  # the noise is the same in both
    assert added.norm() == pytest.approx(0.5, rel=1e-3)
    assert int((added[: 8 * 9].view(8, 9) != 0).any(1).sum()) == 4


def test_the_trainer_refuses_top_channels():
    with pytest.raises(ValueError, match="--sparse-channels random"):
        Trainer(*setting(), replace(RECIPE, sparsity=Sparsity(keep=0.5)), CPU, privacy=privacy())


def test_another_criterion():
    def sigmoid(logits, targets, *, reduction):
        return F.binary_cross_entropy_with_logits(logits, targets, reduction=reduction)

    network, (images, labels) = network_of("CNN-w4"), batch(3)
    targets = F.one_hot(labels, 4).float()
    losses = [sigmoid(network(images[i : i + 1]), targets[i : i + 1], reduction="sum") for i in range(3)]
    wanted = torch.stack([flat(torch.autograd.grad(loss, network.parameters())) for loss in losses])
    found = ExampleGradients(network, SHAPE, criterion=sigmoid)(images, targets)
    torch.testing.assert_close(found.clipped_rows(1e9), wanted, rtol=1e-3, atol=1e-5)
