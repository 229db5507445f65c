"""Builds a network whose initial weights come from a given random stream."""

import torch

from fedglad.core.trust import names_code
from fedglad.models.adapter import build_plugin
from fedglad.models.backbone_network import Levels, Pretrained
from fedglad.models.backbones import load_backbone
from fedglad.models.names import MODELS, ModelSpec
from fedglad.models.network import Network, Shape
from fedglad.models.streams import DrawFrom


def build_model(
    spec: ModelSpec, shape: Shape, classes: int, generator: torch.Generator, levels: Levels | None = None
) -> Network:
    """A new network on the CPU, with PyTorch's default initialisation drawn from `generator` alone.

    A backbone has a normalisation of its own, so it needs the `levels` of the images that it will be given.
    """
    if spec.pretrained:
        assert levels is not None
        backbone = load_backbone(spec.name)
        with DrawFrom(generator):
            return Pretrained(backbone, classes, levels, spec.fine_tune)
    architecture = MODELS.load(spec.name)
    with DrawFrom(generator):
        if names_code(spec.name):
            return build_plugin(architecture, spec, shape, classes)
        return architecture(spec, shape, classes)
