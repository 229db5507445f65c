import copy
import pickle

import pytest
import torch

import stylegan_xl
from stylegan_xl.errors import ConfigurationError
from tests.stylegan_xl.snapshots import assert_same, tiny


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def latents(generator, count=3):
    class_ids = torch.arange(count) % generator.c_dim if generator.c_dim else None
    return generator.mapping(noise(count, generator.z_dim), class_ids)


@pytest.fixture
def generator():
    return tiny()


def test_weights_follow_the_seed_and_leave_global_randomness_alone(generator):
    state = torch.get_rng_state()
    assert_same(tiny(), generator)
    assert not torch.equal(tiny(seed=1).mapping.fc0.weight, generator.mapping.fc0.weight)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("compact", {}),
        ("compact", {"resolution": 64, "img_channels": 1, "classes": 0}),
        ("cifar10", {"channels": 24, "margin": 2}),
    ],
)
def test_fresh_images_are_neither_flat_nor_saturated(name, overrides):
    generator = stylegan_xl.create(name, **overrides)
    images = generator.synthesis(latents(generator, 6))
    assert images.shape == (6, generator.img_channels, *[generator.img_resolution] * 2)
    assert images.std(dim=(2, 3)).mean() > 0.08
    assert images.std(dim=0).mean() > 0.08
    assert (images.abs() < 1).float().mean() > 0.85
    assert generator.architecture.parameter_count == sum(p.numel() for p in generator.parameters())


def test_every_cut_gives_the_same_image_and_trains(generator):
    ws = latents(generator).requires_grad_()
    whole = generator.synthesis(ws)
    for cut in range(len(generator.layer_names)):
        f = generator.to_f(ws, cut).detach().requires_grad_()
        image = generator.from_f(ws, f, cut)
        grad_ws, grad_f = torch.autograd.grad(image.square().sum(), (ws, f))
        assert f.shape[1:] == generator.f_shape(cut)
        torch.testing.assert_close(image, whole)
        assert grad_f.any()
        assert (grad_ws.abs().sum(dim=(0, 2)) > 0).tolist() == [row > cut for row in range(generator.num_ws)]


@pytest.mark.parametrize("cut", [-1, 4, 16])
def test_other_cuts_are_refused_with_the_range(generator, cut):
    ws = latents(generator)
    for call in (
        lambda: generator.to_f(ws, cut),
        lambda: generator.from_f(ws, ws, cut),
        lambda: generator.f_shape(cut),
    ):
        with pytest.raises(ConfigurationError, match="from 0 to 3"):
            call()


def test_no_sample_depends_on_another(generator):
    ws = latents(generator)
    alone = generator.synthesis(ws[:1])
    ws[1], ws[2] = torch.nan, 1e6
    torch.testing.assert_close(generator.synthesis(ws)[:1], alone)


def test_weight_gradients_match_finite_differences(generator):
    generator.double().requires_grad_()
    generator.synthesis.input.affine.weight.data.copy_(noise(4, 8))

    def loss():
        return generator.synthesis(latents(generator, 2)).square().sum()

    loss().backward()
    with torch.no_grad():
        for name, parameter in generator.named_parameters():
            step = 1e-7 * noise(*parameter.shape).double()
            before = loss()
            parameter += step
            change = loss() - before
            assert float(change) == pytest.approx(float((parameter.grad * step).sum()), rel=1e-2), name


def test_copies_are_independent_and_follow_loaded_weights(generator):
    ws, other = latents(generator), tiny(seed=1)
    image = generator.synthesis(ws)
    for clone in (copy.deepcopy(generator), pickle.loads(pickle.dumps(generator))):
        torch.testing.assert_close(clone.synthesis(ws), image)
        clone.load_state_dict(other.state_dict())
        torch.testing.assert_close(clone.synthesis(ws), other.synthesis(ws))
    assert torch.equal(generator.synthesis(ws), image)


def test_autocast_leaves_latents_exact_and_images_float32(generator):
    ws = latents(generator)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(latents(generator), ws)
        image = generator.synthesis(ws)
    torch.testing.assert_close(image, generator.synthesis(ws), rtol=0, atol=0.05)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g: g.mapping(torch.ones(1, 5), [0]), "N×4"),
        (lambda g: g.mapping(torch.ones(1, 4), None), "is conditional"),
        (lambda g: g.mapping(torch.ones(1, 4), [3]), "from 0 to 2"),
        (lambda g: g.mapping(torch.ones(1, 4), [-1]), "from 0 to 2"),
        (lambda g: g.mapping(torch.ones(3, 4), torch.eye(3)), "not one-hot"),
        (lambda g: tiny(classes=0).mapping(torch.ones(1, 4), [0]), "is unconditional"),
        (lambda g: g.synthesis(torch.ones(1, 8)), "N×5×8"),
        (lambda g: g.from_f(torch.ones(1, 5, 8), torch.ones(1, 6, 8, 8), 0), "f must have shape"),
        (lambda g: tiny(seed=-1), "seed"),
    ],
)
def test_bad_arguments(generator, call, message):
    with pytest.raises(ConfigurationError, match=message):
        call(generator)


@pytest.mark.parametrize(
    ("source", "layout"),
    [("Compact", "compact"), ("random:cifar10", "cifar10"), ("random:conditional", "random_conditional")],
)
def test_resolve_makes_fresh_generators(source, layout):
    overrides = {"seed": 3, "resolution": 16, "channels": 4, "layers": 3, "margin": 0}
    assert_same(stylegan_xl.resolve(source, **overrides), stylegan_xl.create(layout, **overrides))


def test_an_untrained_lean_generator_is_an_inverse_haar_transform():
    G, f = stylegan_xl.create("lean"), torch.randn(2, 5, 16, 16, generator=torch.Generator().manual_seed(0))
    grey, red, green, across, down = f.repeat_interleave(2, 2).repeat_interleave(2, 3).unbind(1)
    signs = torch.tensor([-1.0, 1.0]).repeat(16)
    grey = grey + 0.6 * (across * signs + down * signs[:, None])
    expected = torch.stack([grey + red + green / 2, grey - green, grey - red + green / 2], 1)
    torch.testing.assert_close(G.from_f(torch.randn(2, G.num_ws, G.w_dim), f, 0), expected, atol=1e-4, rtol=0)
