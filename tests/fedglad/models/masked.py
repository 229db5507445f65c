"""Sparse backpropagation the slow, obvious way: a dense pass, with a mask on each convolution's gradient."""

from contextlib import ExitStack, contextmanager

import torch
from torch.nn.modules.conv import _ConvNd


def convolutions(network):
    return [layer for layer in network.modules() if isinstance(layer, _ConvNd)]


@contextmanager
def masked(network, backward):
    """Surrounds one forward pass."""
    draws = None if backward.seed is None else torch.Generator().manual_seed(backward.seed)

    def watch(layer, inputs, output):
        channels = output.shape[1]
        drawn = draws and torch.randperm(channels, generator=draws)

        def mask(grad):
            scores = grad.double().transpose(0, 1).flatten(1).abs().mean(1)
            order = scores.argsort(descending=True) if draws is None else drawn
            grad = grad.clone()
            grad[:, order[max(int(backward.keep * channels), 1) :]] = 0
            return grad

        output.register_hook(mask)

    with ExitStack() as hooks:
        for layer in convolutions(network):
            hooks.enter_context(layer.register_forward_hook(watch))
        yield


def touched_filters(network):
    """For each convolution, how many filters have a gradient, and how many there are."""
    return [(int(c.weight.grad.flatten(1).any(1).sum()), c.out_channels) for c in convolutions(network)]
