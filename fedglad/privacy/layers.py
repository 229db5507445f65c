"""The layers that DP-SGD cannot take, and their replacements."""

import math

import torch
from torch import nn

from fedglad.core.errors import InputError
from fedglad.models.network import Shape

_MAX_GROUPS = 32


def mixing_layer(network: nn.Module) -> str | None:
    """The name of the first layer that pools examples."""
    return next((name for name, layer in network.named_modules() if _pools_examples(layer)), None)


def check_layers(network: nn.Module) -> None:
    if (name := mixing_layer(network)) is not None:
        raise InputError(
            f"The layer {name}, a {type(network.get_submodule(name)).__name__}, keeps statistics of whole "
            "batches, which clipping does not bound. Choose a --model and --norm that have no such layer."
        )


@torch.no_grad()
def check_apart(network: nn.Module, shape: Shape) -> None:
    """Refuse a network in which an example reaches another's output, or a buffer. A refused one is spoilt.

    Plug-ins can do either with no telltale layer, so a NaN image is sent through to see where it spreads.
    """
    check_layers(network)
    images = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))
    images[1] = torch.nan
    device = next(network.parameters()).device  # not every GPU kernel passes a NaN on
    for training in (False, True):
        others = network.cpu().train(training)(images.clone())[::2]
        if any(tensor.isnan().any() for tensor in (others, *network.state_dict().values())):
            raise InputError(
                "--epsilon cannot give its guarantee: the model mixes a batch's examples, or keeps "
                "statistics of them, which clipping does not bound. Choose another --model."
            )
    network.to(device)


def repair(network: nn.Module) -> int:
    """Put group norm in place of every norm that pools examples, and return how many there were."""
    replaced = 0
    for parent in list(network.modules()):
        for name, layer in parent.named_children():
            if _pools_examples(layer):
                setattr(parent, name, _group_norm(layer))
                replaced += 1
    return replaced


def _pools_examples(layer: nn.Module) -> bool:
    return isinstance(layer, nn.modules.batchnorm._BatchNorm) or getattr(layer, "track_running_stats", False)


def _group_norm(layer: nn.Module) -> nn.GroupNorm:
    assert isinstance(layer, nn.modules.batchnorm._NormBase)
    channels = layer.num_features
    if isinstance(layer, nn.modules.instancenorm._InstanceNorm):
        return nn.GroupNorm(channels, channels, layer.eps, layer.affine)
    # A group of one channel would erase a feature map of one pixel.
    groups = math.gcd(_MAX_GROUPS, channels // 2) if channels % 2 == 0 else 1
    return nn.GroupNorm(groups, channels, layer.eps, layer.affine)
