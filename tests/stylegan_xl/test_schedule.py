import random
import subprocess
import sys

import pytest
import torch

import stylegan_xl
from stylegan_xl.errors import ConfigurationError

TABLE = 1000 * 320  # the released files carry every row of the class embedding, used or not


@pytest.mark.parametrize(
    ("name", "num_ws", "millions"),
    [
        ("cifar10", 12, 18.0),
        ("imagenet16", 12, 18.0),
        ("imagenet32", 17, 84.6),
        ("imagenet64", 22, 134.4),
        ("imagenet128", 27, 158.7),
        ("imagenet256", 32, 166.3),
        ("imagenet512", 37, 168.4),
        ("imagenet1024", 40, 168.7),
        ("FFHQ256", 18, 67.9),
    ],
)
def test_sizes_of_released_models(name, num_ws, millions):
    described = stylegan_xl.architecture(name)
    assert described.num_ws == num_ws
    assert round((described.parameter_count - 320 * described.c_dim + TABLE) / 1e6, 1) == millions


@pytest.mark.parametrize(
    ("file", "layout", "base"),
    [
        ("superres32_cond", "imagenet32", 256),
        ("radial32_cond", "cifar10", 288),
        ("plain32_uncond", "random_conditional", 256),
    ],
)
def test_designs_the_filters_that_the_authors_code_does(shared, file, layout, base):
    stored = stylegan_xl.load(shared / "golden" / "stylegan-xl" / f"{file}.pkl").architecture
    channels = stored.fourier.channels
    designed = stylegan_xl.architecture(layout, channels=channels, channel_base=base, w_dim=stored.w_dim)
    assert designed.fourier == stored.fourier
    assert designed.layer_names == stored.layer_names
    for ours, theirs in zip(designed.layers, stored.layers, strict=True):
        assert (ours.kernel, ours.in_size, ours.affine) == (theirs.kernel, theirs.in_size, theirs.affine)
        assert dict(ours.band) == pytest.approx(dict(theirs.band))
        for (name, got), (_, expected) in zip(ours.activation, theirs.activation, strict=True):
            if name.endswith("_filter") and expected:
                torch.testing.assert_close(torch.tensor(got), torch.tensor(expected), rtol=0, atol=1e-7)
            else:
                assert got == expected


def test_any_overrides_give_the_images_asked_for():
    draw = random.Random(0)
    for _ in range(60):
        name = draw.choice(["compact", "cifar10", "imagenet64", "ffhq256", "random_unconditional"])
        asked = {
            "resolution": 2 ** draw.randint(4, 9),
            "img_channels": draw.choice([1, 3]),
            "classes": draw.randrange(3),
        }
        if draw.random() < 0.5:
            asked["layers"] = draw.randint(3, 12)
        got = stylegan_xl.architecture(
            name, margin=draw.randint(0, 11), channels=draw.randint(1, 70), **asked
        )
        assert (got.img_resolution, got.img_channels, got.c_dim) == tuple(asked.values())[:3]


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("cifar11", {}, "Choose from lean, compact, cifar10"),
        ("compact", {"width": 3}, "no setting width. Choose from resolution"),
        ("compact", {"resolution": 48}, "resolution: Input should be 16, 32"),
        ("compact", {"layers": 2}, "layers"),
        ("compact", {"img_channels": 2}, "img_channels"),
        ("compact", {"resolution": 64, "stem_resolution": 32}, "list them in heads"),
        (
            "compact",
            {"channels": 8192, "channel_base": 10**9, "kernel": 3},
            "limit is 1,000,000,000 parameters",
        ),
    ],
)
def test_bad_layouts(name, overrides, message):
    with pytest.raises(ConfigurationError, match=message):
        stylegan_xl.architecture(name, **overrides)


def test_describing_and_downloading_need_no_torch():
    script = (
        "import sys, stylegan_xl, fedglad.core.download, fedglad.cli.generator; "
        "stylegan_xl.architecture('cifar10').f_shape(5); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
