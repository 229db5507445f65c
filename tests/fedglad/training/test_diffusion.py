import math

import pytest
import torch

from fedglad.training.diffusion import Diffusion


def test_the_schedule_is_the_cosine_with_its_last_beta_capped():
    alpha_bar = Diffusion(2).alpha_bar.tolist()
    middle = (math.cos(0.508 / 1.008 * math.pi / 2) / math.cos(0.008 / 1.008 * math.pi / 2)) ** 2
    assert alpha_bar == pytest.approx([1, middle, middle / 1000])
    assert middle == pytest.approx(0.49384, abs=1e-5)


def test_the_loss_is_the_squared_error_of_the_noise():
    process, clean, noise = Diffusion(2), torch.full((2, 1, 2, 2), 0.5), torch.full((2, 1, 2, 2), 2.0)
    losses = process.losses(lambda noisy, t: noisy, clean, torch.tensor([0, 1]), noise)
    assert losses.tolist() == pytest.approx([1.5**2, (0.70274 * 0.5 + 0.71145 * 2 - 2) ** 2], rel=1e-3)


@pytest.mark.parametrize(("t", "s"), [(1, 0), (400, 399), (700, 250), (1000, 980)])
def test_the_posterior_is_that_of_conditioning_two_gaussians(t, s):
    process, clean, noisy = Diffusion(1000), 0.3, -1.2
    now, then = process.alpha_bar[[t, s]].tolist()
    covariance = math.sqrt(now / then) * (1 - then)
    gain = covariance / (1 - now)
    expected = math.sqrt(then) * clean + gain * (noisy - math.sqrt(now) * clean), 1 - then - gain * covariance
    assert process.posterior(clean, noisy, t, s) == pytest.approx(expected)


def test_timesteps_are_uniform_in_every_place_and_evenly_spread():
    process, draws = Diffusion(10), torch.Generator().manual_seed(0)
    batches = torch.stack([process.draw_timesteps(3, draws) for _ in range(3000)])
    for place in batches.T:
        assert place.bincount().tolist() == pytest.approx([0] + [300] * 10, abs=55)
    assert batches.sort().values.diff().unique().tolist() == [3, 4]


@pytest.mark.parametrize("steps", [1000, 300])
def test_with_the_exact_denoiser_samples_follow_the_data(steps):
    process, draws, mean, deviation = Diffusion(1000), torch.Generator().manual_seed(0), 0.2, 0.15

    def exact(noisy, t):
        signal, spread = process.scales(t, noisy.device)
        return spread * (noisy - signal * mean) / ((signal * deviation) ** 2 + spread**2)

    samples = process.sample(exact, lambda: torch.randn(1, 1, 64, 64, generator=draws), steps)
    assert (samples.mean().item(), samples.std().item()) == pytest.approx((mean, deviation), abs=0.008)
