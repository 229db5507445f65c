import pytest
import torch

from fedglad.core.seeds import Seed
from fedglad.distillation.distiller import random_latents
from fedglad.distillation.spaces.base import ImageFormat
from fedglad.training.examples import Normalisation
from tests.fedglad import toy

LABELS = torch.tensor([0, 0, 2])


def start(**options):
    renderer = toy.plan(**options).context.renderer
    return renderer, random_latents(renderer, LABELS, Seed(0))


@pytest.mark.parametrize("layer", [-1, 0, 2, 4])
def test_an_image_is_the_generators_output_normalised_like_the_data(layer):
    renderer, latents = start(layer=layer, clamp=False)
    pixels = (renderer.space.generator.synthesis(latents["w"]) + 1) / 2
    torch.testing.assert_close(renderer.render(latents), (pixels - 0.5) / 0.5, atol=1e-3, rtol=0)


def test_two_alias_free_layers_follow_the_default_cut():
    space = toy.plan().context.renderer.space
    assert sum(not layer.is_torgb for layer in space.generator.architecture.layers[space.layer :]) >= 2


def test_averaged_w_is_nearly_one_point_for_each_class():
    plain, averaged = start()[1]["w"], start(avg_w=True)[1]["w"]
    assert (averaged[0] - averaged[1]).norm() < 0.1 * (plain[0] - plain[1]).norm()
    assert (averaged[0] - averaged[2]).norm() > 5 * (averaged[0] - averaged[1]).norm()


def test_random_f_keeps_only_each_samples_mean_and_deviation():
    plain, noise = start()[1]["f"].flatten(1), start(rand_f=True)[1]["f"].flatten(1)
    torch.testing.assert_close(torch.std_mean(noise, 1), torch.std_mean(plain, 1), atol=0.05, rtol=0)
    assert torch.corrcoef(torch.stack([plain[0], noise[0]]))[0, 1].abs() < 0.05


def test_a_clipped_pixel_can_come_back_but_not_go_further():
    image_format = ImageFormat((1, 1, 4), Normalisation([0.5], [0.25]), clamp=True)
    images = torch.tensor([[[[-3.0, -3.0, 0.0, 3.0]]]], requires_grad=True)
    clamped = image_format.finish(images)
    clamped.backward(torch.tensor([[[[1.0, -1.0, 1.0, 1.0]]]]))
    assert clamped.flatten().tolist() == [-2, -2, 0, 2]
    assert images.grad.flatten().tolist() == [0, -1, 1, 1]


@pytest.mark.parametrize("learned", [False, True])
def test_the_lean_generator_is_one_matrix_until_it_learns(learned):
    space = toy.plan(generator="lean", clamp=False).context.renderer.space
    weights = space.generator.state_dict()
    nudged = {name: x + 0.01 * learned * name.endswith("affine.weight") for name, x in weights.items()}
    space = space.with_decoder(nudged, trainable=False)
    latents = space.start(LABELS, [Seed(k) for k in range(10, 13)])
    images = space.generator.from_f(latents["w"], latents["f"].permute(0, 3, 1, 2), space.layer)
    torch.testing.assert_close(space.render(latents), images, atol=1e-4, rtol=1e-4)
    assert (space._linear_map is None) == learned
