import subprocess
import sys

import pytest

from fedglad.core.errors import InputError
from fedglad.models.names import ModelSpec


@pytest.mark.parametrize(
    ("spec", "label"),
    [
        (ModelSpec("convnet"), "ConvNet"),
        (ModelSpec("ConvNet", 32), "ConvNet-w32"),
        (ModelSpec("ConvNet", depth=5), "ConvNet-d5"),
        (ModelSpec("vgg11cifar", 8), "VGG11-w8"),
        (ModelSpec("ViT", 32, 2), "ViT-w32-d2"),
    ],
)
def test_parse_inverts_label(spec, label):
    assert spec.label == label
    assert ModelSpec.parse(label.upper()) == spec


def test_published_sizes_are_left_out_of_the_label():
    assert ModelSpec("ConvNet", 128, 3).label == "ConvNet"


@pytest.mark.parametrize(
    ("label", "message"),
    [
        ("ResNet19", "Did you mean ResNet18"),
        ("ConvNet-32", "VGG11-w8"),
        ("ConvNet-w0", "from 1 to"),
        ("ViT-d1000", "from 1 to"),
        ("VGG11-d3", "fixed depth"),
    ],
)
def test_a_wrong_label_is_explained(label, message):
    with pytest.raises(InputError, match=message):
        ModelSpec.parse(label)


def test_a_wrong_norm_is_explained():
    with pytest.raises(InputError, match="Did you mean instance"):
        ModelSpec("ConvNet", norm="instancenorm")


def test_names_need_no_torch():
    check = "import sys, fedglad.models.names; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)
