import hashlib
import json
import sys
from pathlib import Path
from unittest import mock

import huggingface_hub
import pytest
import timm
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn

from fedglad.core.errors import InputError
from fedglad.models.backbone_folding import folded, placed
from fedglad.models.backbone_network import FEATURE_NORM, blocks
from fedglad.models.backbone_trunks import Trunk
from fedglad.models.backbones import Backbone, load_backbone
from fedglad.models.build import build_model
from fedglad.models.names import ModelSpec
from fedglad.training.examples import Normalisation
from tests.fedglad.pretrained import MEAN, STD, published, tiny_backbone

CPU = torch.device("cpu")
VIT = {"embed_dim": 12, "depth": 2, "num_heads": 2, "patch_size": 14}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return tiny_backbone(tmp_path_factory.mktemp("tiny"))


def pixels(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


def relative(found, expected):
    return float(((found - expected).norm() / expected.norm()).detach())


def with_gradient(function, x):
    y = function(x := x.clone().requires_grad_())
    return y, torch.autograd.grad(y.square().sum(), x)[0]


def in_float32(backbone, x):
    with mock.patch("fedglad.models.backbones.has_bfloat16", return_value=False):
        return backbone(x)


def reference(folder, side):
    """The model as timm builds it, behind PyTorch's own resizing."""
    config = json.loads(Path(folder, "config.json").read_text())
    module = timm.create_model(config["architecture"], **config["model_args"]).eval()
    module.load_state_dict(load_file(Path(folder, "model.safetensors")))
    module.reset_classifier(0)
    return lambda x: module(Normalisation(MEAN, STD).apply(F.interpolate(x, side, mode="bicubic")))


@pytest.mark.parametrize(("channels", "side", "seen"), [(1, 32, 128), (3, 128, 128), (3, 135, 135)])
def test_features_and_their_gradient_are_timms(tiny, channels, side, seen):
    backbone, x = load_backbone(tiny), pixels(2, channels, side, side)
    features, gradient = with_gradient(lambda x: in_float32(backbone, x), x)
    expected, expected_gradient = with_gradient(reference(tiny, seen), x)
    assert features.shape == (2, backbone.width) == (2, 16)
    assert relative(features, expected) < 1e-5 and relative(gradient, expected_gradient) < 1e-2
    assert backbone(x).dtype == torch.float32 and relative(backbone(x), expected) < 0.03
    assert backbone.digest == hashlib.sha256(Path(tiny, "model.safetensors").read_bytes()).hexdigest()


@pytest.mark.parametrize(("size", "stride"), [(1, 1), (3, 1), (1, 2), (3, 2), (7, 2), (5, 2), (4, 4)])
@pytest.mark.parametrize("sides", [(8, 8), (9, 6)])
def test_a_packed_convolution_is_the_plain_one(size, stride, sides):
    conv = nn.Sequential(nn.Conv2d(3, 5, size, stride, size // 2)).requires_grad_(False)
    expected = with_gradient(conv, x := pixels(2, 3, *sides))
    torch.testing.assert_close(with_gradient(placed(conv, CPU, torch.float32), x), expected)


def test_a_norm_is_not_folded_into_a_convolution_whose_output_is_also_used_elsewhere():
    class Forked(nn.Sequential):
        def forward(self, x):
            return (y := self[0](x)) + self[1](y)

    for kind, norms in ((nn.Sequential, 0), (Forked, 1)):
        module, x = kind(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)).eval(), pixels(1, 3, 8, 8)
        module[1].running_var.fill_(4)
        assert sum(isinstance(layer, nn.BatchNorm2d) for layer in folded(module, x)) == norms
        torch.testing.assert_close(folded(module, x)(x), module(x))


def test_a_backbone_that_mixes_examples_is_refused():
    module = nn.Sequential(
        nn.BatchNorm2d(3, track_running_stats=False), nn.AdaptiveMaxPool2d(1), nn.Flatten()
    )
    with pytest.raises(InputError, match="mixes a batch's images"):
        Backbone("mixing", Trunk(module, MEAN, STD, 128, 1), "", None)


def test_the_side_follows_the_patches_or_is_fixed(tmp_path):
    vit = load_backbone(tiny_backbone(tmp_path / "vit", "vit_tiny_patch16_224", **VIT))
    mixer = load_backbone(tiny_backbone(tmp_path / "mixer", "gmlp_ti16_224"))
    assert [vit.side(side) for side in (32, 128, 256)] == [126, 126, 252]
    assert mixer.side(32) == mixer.side(256) == 224
    assert vit(pixels(1, 3, 256, 256)).shape == (1, 12)


def test_a_transformers_encoder_gives_its_class_token(tmp_path):
    transformers = pytest.importorskip("transformers", reason="needs the transformers extra")
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}
    model = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=128, **sizes)).eval()
    model.save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"has no preprocessor_config\.json"):
        load_backbone(str(tmp_path))
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"image_mean": MEAN, "image_std": STD}))
    backbone, x = load_backbone(str(tmp_path)), pixels(2, 3, 128, 128)
    expected = model.vit(Normalisation(MEAN, STD).apply(x)).last_hidden_state[:, 0]
    assert relative(in_float32(backbone, x), expected) < 1e-5
    assert len(blocks(backbone.module)) == 2

    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(InputError, match="gpt2 model, which is not an image encoder"):
        load_backbone(str(tmp_path))


def test_the_published_resnet_is_timms():
    backbone, x = published(), pixels(2, 3, 128, 128)
    expected = backbone.module(Normalisation((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)).apply(x))
    assert backbone.digest.startswith("80c49dee") and len(blocks(backbone.module)) == 8
    assert relative(in_float32(backbone, x), expected) < 1e-4 and relative(backbone(x), expected) < 0.03


def configured(**values):
    def change(folder):
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | values))

    return change


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"), "Pickled"),
        (lambda folder: (folder / "model.safetensors").write_text("version git-lfs"), "is damaged"),
        (lambda folder: save_file({"x": torch.ones(1)}, folder / "model.safetensors"), "lacks .* tensors"),
        (lambda folder: (folder / "config.json").write_text("[1"), "not a JSON object"),
        (lambda folder: (folder / "config.json").write_text("{}"), "neither timm's nor"),
        (lambda folder: (folder / "config.json").write_text('{"model_type": "vit"}'), r"fedglad\[transf"),
        (lambda folder: folder.rename(folder.with_name("moved")), "There is no folder"),
        (configured(architecture="hf-hub:some/other"), "own code is never run"),
        (configured(model_args={"checkpoint_path": "weights.pth"}), "Cannot make an image encoder"),
    ],
)
def test_a_wrong_folder_is_explained(tmp_path, monkeypatch, damage, message):
    monkeypatch.setitem(sys.modules, "transformers", None)
    name = tiny_backbone(tmp_path / "model")
    damage(Path(name))
    with pytest.raises(InputError, match=message):
        load_backbone(name)


def test_without_a_network_the_error_says_how_to_bring_a_copy(monkeypatch):
    def unreachable(*arguments):
        raise huggingface_hub.errors.LocalEntryNotFoundError("no connection")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", unreachable)
    with pytest.raises(InputError, match="hf download some/model --local-dir FOLDER"):
        load_backbone("some/model")
    with pytest.raises(InputError, match="neither a folder nor a Hugging Face id"):
        load_backbone("resnet18")


@pytest.mark.parametrize(
    ("fine_tune", "trained"),
    [
        (0, set()),
        (1, {"layer4"}),
        (3, {"layer3", "layer4"}),
        ("all", {"conv1", *map("layer{}".format, "1234")}),
    ],
)
def test_a_networks_state_is_what_it_trains(tiny, fine_tune, trained):
    levels, x = Normalisation([0.3], [0.5]), pixels(2, 1, 32, 32)
    network = build_model(ModelSpec(tiny, fine_tune=fine_tune), (1, 32, 32), 3, torch.Generator(), levels)
    assert list(network.state_dict()) == [name for name, _ in network.named_parameters()]
    assert {name.split(".")[1] for name in network.state_dict()} == trained | {"weight", "bias"}
    expected = reference(tiny, 128)(x)
    if fine_tune:
        expected = FEATURE_NORM * expected / expected.norm(dim=1, keepdim=True)
    assert relative(network.train().embed(levels.apply(x)), expected) < 0.03


def test_more_blocks_than_there_are_are_refused(tiny):
    with pytest.raises(InputError, match="has 8 blocks"):
        build_model(ModelSpec(tiny, fine_tune=9), (1, 32, 32), 3, torch.Generator(), Normalisation([0], [1]))
