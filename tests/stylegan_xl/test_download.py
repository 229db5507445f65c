import io

import pytest
from tqdm import tqdm

import stylegan_xl
from stylegan_xl.errors import CheckpointError, DownloadError
from tests.downloads import serving  # noqa: F401 (a fixture)
from tests.stylegan_xl.snapshots import assert_same, dumps, official, tiny


def test_official_names_are_downloaded_once(server):
    generator, bar = tiny(), tqdm(total=1, file=io.StringIO())
    server.body = dumps({"G_ema": official(generator)})
    assert_same(stylegan_xl.load("CIFAR10", progress=bar), generator)
    assert_same(stylegan_xl.resolve("cifar10", seed=1, resolution=64), generator)
    assert server.requested == ["/cifar10.pkl"]
    assert bar.n == len(server.body)


def test_half_a_checkpoint_of_unstated_length_is_not_cached(server, tmp_path):
    server.body, server.headers = dumps({"G_ema": official(tiny())})[:5000], {"Content-Length": None}
    with pytest.raises(DownloadError, match=r"cifar10.pkl: .* cannot be loaded: it is cut short"):
        stylegan_xl.load("cifar10")
    assert not list((tmp_path / "generators").iterdir())


def test_a_bad_file_placed_by_hand_is_kept_and_named(server, tmp_path):
    placed = tmp_path / "generators" / "ffhq256.pkl"
    placed.parent.mkdir()
    placed.write_text("<html>")
    with pytest.raises(CheckpointError, match=r"web page.*Delete it"):
        stylegan_xl.load("ffhq256")
    assert placed.exists()
