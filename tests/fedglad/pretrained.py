"""Backbones for tests: tiny random ones in a folder, and the smallest published one."""

import json
import os

import pytest
import timm
import torch
from safetensors.torch import save_file

from fedglad.core.errors import InputError
from fedglad.models.backbones import load_backbone

RESNET18 = "timm/resnet18.a1_in1k"
MEAN, STD = (0.4, 0.5, 0.6), (0.2, 0.25, 0.3)


def tiny_backbone(folder, architecture="resnet18", seed=0, **arguments):
    """Saves a random timm model, by default a ResNet-18 of 16 features, and gives its name."""
    if architecture == "resnet18":
        arguments = {"channels": [8, 8, 16, 16], "stem_type": "deep", "stem_width": 4} | arguments
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        module = timm.create_model(architecture, **arguments)
        for norm in module.modules():
            if isinstance(norm, torch.nn.BatchNorm2d):
                for scale, shift in ((norm.weight, norm.bias), (norm.running_var, norm.running_mean)):
                    scale.uniform_(0.5, 1.5)
                    shift.normal_(0, 0.1)
    stated = {"mean": MEAN, "std": STD, "input_size": module.pretrained_cfg["input_size"]}
    config = {"architecture": architecture, "model_args": arguments, "pretrained_cfg": stated}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(module.state_dict(), folder / "model.safetensors")
    return str(folder)


def published(name=RESNET18):
    """Skips the test if the model cannot be had, except in CI."""
    try:
        return load_backbone(name)
    except InputError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))
