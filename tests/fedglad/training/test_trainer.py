import copy
import math

import pytest
import torch
import torch.nn.functional as F

from fedglad.core.compute import Compute
from fedglad.core.errors import RunError
from fedglad.core.seeds import Seed
from fedglad.training.examples import ImageSet
from fedglad.training.tiles import pack_tiles, unpack_tiles
from fedglad.training.trainer import Recipe, Trainer, shuffled_batches, train
from tests.fedglad import toy


@pytest.mark.parametrize("averaging", [0.0, 0.995])
def test_training_equals_sgd_written_out(averaging):
    plan = toy.plan(method="fedavg")
    network = plan.context.fresh_network(Seed(0))
    obvious, (images, labels) = copy.deepcopy(network), plan.training_data.batch(torch.arange(120))
    recipe = Recipe(epochs=3, batch_size=120, lr=0.02, momentum=0.9, weight_decay=0.1, averaging=averaging)
    weights = list(obvious.parameters())
    velocities, averages = [0] * len(weights), [weight.detach().clone() for weight in weights]
    for step in range(3):
        gradients = torch.autograd.grad(F.cross_entropy(obvious(images), labels), weights)
        decay = min(averaging, (step + 1) / (step + 10))
        for i, (weight, gradient) in enumerate(zip(weights, gradients, strict=True)):
            velocities[i] = 0.9 * velocities[i] + gradient + 0.1 * weight.detach()
            weight.data -= 0.02 * velocities[i]
            averages[i] = decay * averages[i] + (1 - decay) * weight.detach()

    train(network, plan.training_data, recipe, Seed(1), plan.context.compute, rate_flag="--lr-net")

    torch.testing.assert_close(
        [weight.detach() for weight in network.parameters()], averages, atol=1e-4, rtol=0
    )


def test_any_module_learns_by_its_own_loss_with_adams_betas():
    module, examples = torch.nn.Conv2d(1, 1, 1), ImageSet(torch.arange(8.0).view(2, 1, 2, 2), torch.arange(2))
    obvious = copy.deepcopy(module)
    adam = torch.optim.Adam(obvious.parameters(), 0.1, (0.0, 0.5))
    recipe = Recipe(epochs=1, batch_size=2, optimizer="adam", lr=0.1, beta2=0.5)

    def loss(images, targets, draws):
        return F.mse_loss(module(images), -2 * images)

    trainer = Trainer(module, examples, recipe, Compute(torch.device("cpu")), loss=loss)
    for _ in range(4):
        trainer.step(torch.arange(2), 0.1, torch.Generator())
        adam.zero_grad()
        F.mse_loss(obvious(examples.images), -2 * examples.images).backward()
        adam.step()
    torch.testing.assert_close(module.state_dict(), obvious.state_dict())


def test_the_rate_warms_up_and_then_follows_a_cosine():
    recipe = Recipe(epochs=1, batch_size=1, lr=2.0, warmup=0.5, cosine=True)
    root = math.sqrt(0.5)
    assert [recipe.rate(step, 8) for step in range(8)] == pytest.approx(
        [0.5, 1, 1.5, 2, 2, 1 + root, 1, 1 - root]
    )


def test_each_epoch_sees_every_example_once_in_even_batches():
    batches = shuffled_batches(11, 5, Seed(0))
    first, second = ([next(batches) for _ in range(3)] for _ in range(2))
    assert [len(batch) for batch in first] == [4, 4, 3]
    assert sorted(torch.cat(first).tolist()) == sorted(torch.cat(second).tolist()) == list(range(11))
    assert not torch.equal(torch.cat(first), torch.cat(second))


def test_divergence_names_the_setting():
    plan = toy.plan(method="fedavg")
    recipe, network = Recipe(epochs=3, batch_size=20, lr=1e30), plan.context.fresh_network(Seed(0))
    with pytest.raises(RunError, match="Lower --lr-net"):
        train(network, plan.training_data, recipe, Seed(1), plan.context.compute, rate_flag="--lr-net")


def test_tiles_run_in_rows_and_each_is_an_example():
    flat = torch.arange(8.0).view(8, 1, 1, 1).expand(8, 1, 4, 4)
    packed = pack_tiles(flat, 4)
    assert packed[1, 0].tolist() == [[4, 4, 5, 5], [4, 4, 5, 5], [6, 6, 7, 7], [6, 6, 7, 7]]
    torch.testing.assert_close(unpack_tiles(packed, 4), flat)
    images, labels = ImageSet(packed, torch.tensor([3, 9]), 4).batch(torch.tensor([6, 1]))
    assert (images[:, 0, 0, 0].tolist(), labels.tolist()) == ([6, 1], [9, 3])
    soft = torch.arange(16.0).view(2, 4, 2)
    assert ImageSet(packed, torch.tensor([0, 1]), 4, soft).batch(torch.tensor([6]))[1].tolist() == [[12, 13]]
