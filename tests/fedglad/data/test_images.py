"""Single image files, as people really save them."""

import struct

import numpy as np
import pytest
from PIL import Image

from tests.fedglad.data.making import encode, flat, load, noise, png, write

COLOUR, GREY = noise(32, 32, 3), noise(32, 32)


@pytest.fixture
def seen(tmp_path):
    """What a file becomes, as H×W×C, in a dataset that consists of it."""

    def load_alone(content, **options):
        write(tmp_path, {f"{split}/{name}/0.png": content for split in ("train", "test") for name in "ab"})
        return load(tmp_path, **options)[0].train.images[0].permute(1, 2, 0).numpy()

    return load_alone


@pytest.mark.parametrize(
    ("mode", "kind", "options"),
    [
        ("RGB", "PNG", {}),
        ("RGB", "BMP", {}),
        ("RGB", "PPM", {}),
        ("RGB", "WEBP", {"lossless": True}),
        ("RGB", "TIFF", {"compression": "tiff_lzw"}),
        ("RGBA", "PNG", {}),
        ("CMYK", "TIFF", {}),
    ],
)
def test_colour_is_the_same_in_any_mode_and_format(seen, mode, kind, options):
    assert np.array_equal(seen(encode(Image.fromarray(COLOUR).convert(mode), kind, **options)), COLOUR)


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGB", "RGBA"])
def test_grey_has_one_channel_however_it_is_saved(seen, mode):
    assert np.array_equal(seen(Image.fromarray(GREY).convert(mode)), GREY[..., None])


def test_cmyk_jpeg_is_not_inverted(seen):
    orange = Image.new("RGB", (32, 32), (250, 120, 10)).convert("CMYK")
    assert np.abs(seen(encode(orange, "JPEG", quality=95)) - np.array([250, 120, 10])).max() <= 3


def test_palette_colours_and_transparency(seen):
    image = Image.fromarray(np.tile(np.uint8([0, 1]), (32, 16)))
    image.putpalette([200, 10, 30, 1, 2, 3])
    assert seen(encode(image, transparency=1))[0, :2].tolist() == [[200, 10, 30], [255, 255, 255]]


def test_half_transparent_black_is_grey(seen):
    assert np.unique(seen(Image.new("RGBA", (32, 32), (0, 0, 0, 51)))).tolist() == [204]


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_exif_rotation_is_applied(seen, kind):
    exif = Image.Exif()
    exif[0x0112] = 6  # show turned clockwise
    assert np.array_equal(seen(encode(np.rot90(COLOUR), kind, exif=exif)), COLOUR)


@pytest.mark.parametrize(("white", "kind"), [(4095, "PNG"), (4095, "TIFF"), (65535, "PNG"), (255, "PNG")])
def test_deep_grey_uses_the_bits_that_it_has(seen, white, kind):
    deep = (GREY * (white / 255)).round().astype(np.uint16)
    assert np.array_equal(seen(encode(deep, kind))[..., 0], GREY)


def test_twelve_bit_colour_and_grey_with_alpha_do_not_turn_black(seen):
    deep = (COLOUR * (4095 / 255)).round().astype(">u2")
    assert np.array_equal(seen(png(32, 32, 16, 2, [row.tobytes() for row in deep])), COLOUR)
    opaque = np.dstack([deep[..., 0], np.full((32, 32), 65535)]).astype(">u2")
    assert np.array_equal(seen(png(32, 32, 16, 4, [row.tobytes() for row in opaque])), COLOUR[..., :1])


def tiff(content, tags):
    tags = sorted(({256: 32, 257: 32, 259: 1, 273: 8, 278: 32, 279: len(content)} | tags).items())
    directory = struct.pack("<H", len(tags)) + b"".join(struct.pack("<HHII", t, 3, 1, v) for t, v in tags)
    return b"II*\0" + struct.pack("<I", 8 + len(content)) + content + directory + bytes(4)


def test_twelve_bit_colour_tiff(seen):
    content = (COLOUR * (4095 / 255)).round().astype("<u2").tobytes()
    assert np.array_equal(seen(tiff(content, {258: 16, 262: 2, 277: 3})), COLOUR)


def test_window_clips_and_scales(seen):
    stripes = np.tile(np.uint16([0, 1000, 1200, 4000]), (32, 8))
    assert seen(stripes, window=(1000, 2000))[0, :4, 0].tolist() == [0, 0, 51, 255]
    assert np.unique(seen(flat(60), window=(50, 100))).tolist() == [51]


def test_one_range_serves_the_whole_dataset_and_spares_eight_bit_files(tmp_path):
    files = {"a/0.png": flat(0) + np.uint16(819), "a/1.png": flat(0) + np.uint16(4095), "b/2.png": flat(77)}
    write(tmp_path / "test", files)
    dataset, notices = load(write(tmp_path / "train", files).parent)
    assert dataset.train.images[:, 0, 0, 0].tolist() == [51, 255, 77]
    assert "4095 as white" in notices


def test_crop_pad_and_stretch(seen):
    wide = np.hstack([flat(10)[:, :16], flat(200), flat(90)[:, :16]])
    assert np.unique(seen(wide, fit="crop")).tolist() == [200]
    assert seen(wide, fit="stretch")[0, [2, 16, 29], 0].tolist() == [10, 200, 90]
    padded = seen(wide, fit="pad")[..., 0]
    assert padded[:, 16].tolist() == [0] * 8 + [200] * 16 + [0] * 8
    assert padded[16, [2, 29]].tolist() == [10, 90]


@pytest.mark.parametrize(
    ("shape", "side"), [((8, 8), 32), ((1, 300), 32), ((60, 90), 64), ((375, 500), 128), ((256, 256), 256)]
)
def test_the_side_follows_the_data(seen, shape, side):
    assert seen(np.zeros(shape, np.uint8), fit="pad").shape == (side, side, 1)


@pytest.mark.parametrize("window", [None, (0, 65535)])
def test_deep_transparency_is_laid_over_white(seen, window):
    row = np.array([(40_092, alpha) for alpha in (0, 65535, 13107, 0)] * 8, ">u2")
    assert seen(png(32, 32, 16, 4, [row.tobytes()] * 32), window=window)[0, :3, 0].tolist() == [255, 156, 235]
    keyed = encode(np.tile(np.uint16([7, 40_092]), (32, 16)), transparency=7)
    assert seen(keyed, window=window)[0, :2, 0].tolist() == [255, 156]


@pytest.mark.parametrize(("depth", "step"), [(8, 1), (16, 257)])
def test_a_tiff_in_which_white_is_zero(seen, depth, step):
    content = ((255 - GREY).astype(f"<u{depth // 8}") * step).tobytes()
    assert np.array_equal(seen(tiff(content, {258: depth, 262: 0, 277: 1}))[..., 0], GREY)
