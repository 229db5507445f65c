"""Builds a network whose initial weights come from a given random stream."""

import torch

from fedglad.core.trust import names_code
from fedglad.models.adapter import build_plugin
from fedglad.models.names import MODELS, ModelSpec
from fedglad.models.network import Network, Shape
from fedglad.models.streams import DrawFrom


def build_model(spec: ModelSpec, shape: Shape, classes: int, generator: torch.Generator) -> Network:
    """A new network on the CPU, with PyTorch's default initialisation drawn from `generator` alone."""
    architecture = MODELS.load(spec.name)
    with DrawFrom(generator):
        if names_code(spec.name):
            return build_plugin(architecture, spec, shape, classes)
        return architecture(spec, shape, classes)
