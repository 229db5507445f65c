import copy
import math
import pickle
import ssl

import numpy as np
import pytest
import scipy.signal
import scipy.stats
import torch
from torch.nn.utils import parameters_to_vector

from fedglad.core.compute import Compute
from fedglad.core.seeds import Seed
from fedglad.models.build import build_model
from fedglad.models.names import MODELS, ModelSpec
from fedglad.privacy.layers import repair
from fedglad.privacy.mechanism import Mechanism
from fedglad.privacy.secret import Secret
from fedglad.privacy.sgd import DpSgd
from fedglad.training.examples import ImageSet
from fedglad.training.trainer import Recipe, Trainer, train
from tests.fedglad.privacy.reference import clipped, gradient_rows

CPU = Compute(torch.device("cpu"))
RECIPE = Recipe(epochs=1, batch_size=1, lr=1.0)
EMPTY = torch.empty(0, dtype=torch.int64)


def setting(label="ConvNet-w8", side=32):
    draws = torch.Generator().manual_seed(0)
    examples = ImageSet(torch.randn(20, 1, side, side, generator=draws), torch.arange(20) % 3)
    return build_model(ModelSpec.parse(label), (1, side, side), 3, draws), examples


def privacy(noise=1.0, physical=64, seed=0, **options):
    """Lots of 10 expected examples, clipped to 0.5."""
    secret = Secret(None if seed is None else np.random.default_rng(seed))
    return DpSgd(Mechanism(0.5, noise, 3), 20, 0.5, physical, secret, **options)


def weights(network):
    return parameters_to_vector(network.parameters()).detach()


def update(lot, privacy, network=None, examples=None, recipe=RECIPE):
    """What one step at rate 1 takes from the weights."""
    if network is None:
        network, examples = setting()
    before = weights(network)
    assert Trainer(network, examples, recipe, CPU, privacy=privacy).step(lot, 1.0, torch.Generator()) is None
    return before - weights(network)


@pytest.mark.parametrize(("reduction", "divisor"), [("sum", 10), ("mean", 7)])
def test_a_step_is_the_clipped_sum_over_the_expected_or_the_actual_size(reduction, divisor):
    network, examples = setting()
    wanted = clipped(gradient_rows(network, *examples.batch(torch.arange(7))), 0.5).sum(0) / divisor
    step = update(torch.arange(7), privacy(1e-3, physical=3, reduction=reduction))
    assert (step - wanted).norm() < 0.03 * wanted.norm()  # the least noise that is allowed is 2%


def test_the_update_does_not_depend_on_the_physical_batch():
    recipe = Recipe(epochs=1, batch_size=1, lr=1.0, augmentation="crop_cutout_scale")
    whole, *others = (update(torch.arange(13), privacy(0.01, size), recipe=recipe) for size in (64, 5, 1))
    for other in others:
        torch.testing.assert_close(other, whole, rtol=0, atol=1e-6)


@pytest.mark.parametrize("lot", [EMPTY, torch.arange(9)])
def test_noise_is_added_once_with_the_stated_deviation_even_to_an_empty_lot(lot):
    first, second = (update(lot, privacy(3.0, 2, seed), *setting("FF-w32")) for seed in (1, 2))
    noise = (first - second) / 2**0.5 / (3.0 * 0.5 / 10)
    assert (noise.mean(), noise.std()) == pytest.approx((0, 1), abs=0.02)
    assert (noise.abs() > 2).float().mean() == pytest.approx(0.0455, abs=0.005)


def test_two_trainings_with_one_seed_differ_unless_they_share_a_secret():
    def trained(secret_seed, seed):
        torch.manual_seed(0)
        np.random.seed(0)
        network, examples = setting("ViT-w16-d1")
        train(network, examples, RECIPE, Seed(seed), CPU, rate_flag="--lr", privacy=privacy(seed=secret_seed))
        return weights(network)

    assert (trained(None, 0) != trained(None, 0)).float().mean() > 0.99
    assert trained(7, 0).equal(trained(7, 1))


@pytest.mark.parametrize("label", [*(f"{name}-w4" for name in MODELS.entries), "shufflenet_v2_x0_5"])
def test_every_architecture_takes_an_empty_step_and_then_a_full_one(label):
    network, examples = setting(label, side=64 if "ImageNet" in label else 32)
    repair(network)
    trainer = Trainer(network, examples, RECIPE, CPU, privacy=privacy())
    for lot in (EMPTY, torch.arange(3)):
        before = weights(network)
        trainer.step(lot, 0.01, torch.Generator())
        assert weights(network).isfinite().all()
        assert (weights(network) != before).float().mean() > 0.99


def test_no_more_than_a_physical_batch_is_ever_in_the_network():
    network, examples = setting()
    trainer, sizes = Trainer(network, examples, RECIPE, CPU, privacy=privacy(physical=6)), []
    network.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    trainer.step(torch.arange(20), 1.0, torch.Generator())
    assert sizes == [6, 6, 6, 2]


def test_a_lot_takes_each_example_independently():
    secret = Secret(np.random.default_rng(0))
    lots = [secret.lot(50, 0.2) for _ in range(4000)]
    sizes = np.array([len(lot) for lot in lots])
    assert (sizes.mean(), sizes.var()) == pytest.approx((10, 8), rel=0.06)
    assert (torch.cat(lots).bincount() / 4000).tolist() == pytest.approx([0.2] * 50, abs=0.025)


def test_secret_draws_never_repeat_and_cannot_be_stored():
    secret = Secret()
    first, second = (torch.rand(1000, generator=secret.draws()) for _ in range(2))
    assert (first != second).float().mean() > 0.99
    assert (first.mean(), first.var()) == pytest.approx((1 / 2, 1 / 12), abs=0.06)
    for store in (pickle.dumps, copy.deepcopy):
        with pytest.raises(TypeError, match="cannot be copied"):
            store(secret)


def test_noise_is_gaussian_and_independent_and_keeps_the_totals_form():
    total = torch.arange(30_003.0).view(3, 73, 137, 1).permute(0, 3, 1, 2) / 1e4
    before, noised = total.clone(), Secret(np.random.default_rng(0)).noised(total, 3.0)
    assert (noised.dtype, noised.stride(), torch.equal(total, before)) == (total.dtype, total.stride(), True)
    noise = (noised - total).flatten().numpy() / 3
    assert scipy.stats.kstest(noise, "norm").pvalue > 0.01
    for values in (noise, noise**2 - 1):
        at_every_lag = scipy.signal.correlate(values, values)[len(values) :] / (values @ values)
        assert np.abs(at_every_lag).max() < 0.03


def test_noise_is_half_the_sum_of_four_draws_from_openssl(monkeypatch):
    uniforms = [0.5, 0.25, 0.125, 1.0, 1.0, 0.5, 0.125, 0.75]
    words = np.array([u * 2**53 - 1 for u in uniforms], np.int64)
    monkeypatch.setattr(ssl, "RAND_bytes", lambda count: words.tobytes()[:count])
    draws = [
        math.sqrt(-2 * math.log(u)) * math.cos(math.tau * v)
        for u, v in zip(uniforms[:4], uniforms[4:], strict=True)
    ]
    assert float(Secret().noised(torch.tensor([7.0]), 10)) == pytest.approx(7 + 10 * sum(draws) / 2)
