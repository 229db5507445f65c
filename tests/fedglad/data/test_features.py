import pytest
import torch

from fedglad.data import features
from fedglad.data.features import features_of
from fedglad.models.backbones import load_backbone
from tests.fedglad.pretrained import tiny_backbone

CPU = torch.device("cpu")


@pytest.fixture
def computed(tmp_path, monkeypatch):
    """Gives features from an empty cache, and whether they had to be computed."""
    monkeypatch.setenv("FEDGLAD_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(features, "_held", {})
    monkeypatch.setattr(features, "FEWEST_STORED", 1)

    def computed(backbone, images):
        batches = []
        return features_of(backbone, images, CPU, lambda: batches.append(1)), bool(batches)

    return computed


def test_features_are_computed_once_for_the_same_weights_and_pixels(tmp_path, computed):
    backbone, other = (load_backbone(tiny_backbone(tmp_path / str(seed), seed=seed)) for seed in (0, 1))
    images = torch.randint(256, (35, 1, 32, 32), generator=torch.Generator().manual_seed(0)).byte()
    first, fresh = computed(backbone, images)
    assert fresh
    torch.testing.assert_close(first, backbone(images / 255), atol=0.02, rtol=0.02)

    features._held.clear()
    again, fresh = computed(backbone, images.clone())
    assert not fresh and again.equal(first)
    (stored,) = (tmp_path / "cache/features").glob("*.safetensors")
    assert stored.parent.stat().st_mode & 0o077 == 0

    features._held.clear()
    stored.write_bytes(stored.read_bytes()[:100])
    again, fresh = computed(backbone, images)
    assert fresh and again.equal(first)

    assert computed(other, images)[1]
    images[0, 0, 0, 0] += 1
    assert computed(backbone, images)[1]
